"""A YOLO data set: the classes' names, and for each image a text file with a row for each object."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import fields, splits
from .dataset import Category, Dataset, Instance, Sample
from .fields import Problems
from .folders import ImageFolder, images_under, name_parts, relative_name
from .images import shown_size

SETTINGS = ".yaml", ".yml"
NAME_FILES = "classes.txt", "obj.names", "_darknet.labels", "labels/classes.txt"

_MOST_OVERHANG = 0.5  # of a side. Anything further out is in pixels


def read_yaml(path: Path, images: Path | None, split: str | None) -> Dataset:
    problems = Problems(path)
    with problems.of("the file"):
        settings = _parsed(path)
        names = _names(fields.required(settings, "names"))
        given = {
            splits.usual_name(name): entries
            for name, entries in settings.items()
            if splits.usual_name(name) in splits.USUAL and entries not in ("", "null", "~", [])
        }
        if not given:
            raise ValueError("it has no train, val or test, which name the images")
    problems.raise_any()
    # To name the training images as val too is to have no validation split.
    given = {name: x for name, x in given.items() if name == "train" or x != given.get("train")}
    entries = given[split := splits.chosen(split, given, path)]
    finder, files = ImageFolder(*_roots(path, settings, images)), list[Path]()
    for entry in entries if isinstance(entries, list) else [entries]:
        with problems.of(split):
            files += _images_of(_located(fields.name(entry, "each entry"), finder), finder, problems)
    problems.raise_any()
    if not files:
        raise splits.SplitError(f"{path}: its split {split!r} has no images")
    return _read(path, finder.roots[0], files, names, "kpt_shape" in settings)


def read_named(names: Path, folder: Path, images: Path | None) -> Dataset:
    """A folder with no splits, whose classes are the lines of a file. With `images`, it needs only labels."""
    lines = fields.read_text(names).rstrip().splitlines()
    with (problems := Problems(names)).of("the file"):
        classes = _names(lines)
    problems.raise_any()
    root = images or folder
    return _read(folder, root, images_under(root), classes, False, images and folder)


def is_row(text: str) -> bool:
    try:
        return len(values := [*map(float, text.split())]) >= 5 and values[0].is_integer()
    except ValueError:
        return False


def _parsed(path: Path) -> Any:
    import yaml

    try:
        return yaml.load(fields.read_text(path), yaml.BaseLoader)  # so a class named no or 1.10 stays text
    except (RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"not YAML: {' '.join(str(error).split())}") from None


def _names(given: Any) -> dict[int, str]:
    pairs = given.items() if isinstance(given, dict) else enumerate(fields.listed(given, "names"))
    names = {fields.whole(i, "a class's number"): fields.name(x, f"the name of class {i}") for i, x in pairs}
    if not names:
        raise ValueError("it names no class")
    return dict(sorted(names.items()))


def _roots(path: Path, settings: dict[str, Any], images: Path | None) -> list[Path]:
    """`path` is often another machine's, or starts from the folder above."""
    stated = Path(fields.string(settings.get("path", ""), "path").strip().replace("\\", "/")).expanduser()
    folders = images, path.parent / stated, path.parent, path.parent.parent / stated if stated.parts else None
    return [*dict.fromkeys(x for x in folders if x and x.is_dir())]


def _located(entry: str, finder: ImageFolder) -> Path:
    # Roboflow writes ../train/images for the folder beside its file, and CVAT data/images.
    whole, inside = entry.replace("\\", "/"), entry.replace("\\", "/").removeprefix("../")
    tried = map(finder.find, (inside, whole, whole.removeprefix("data/")))
    for found in Path(whole) if os.path.isabs(whole) else None, *tried:
        if found and found.exists():
            return found
    raise ValueError(f"{entry} is not in {finder.roots[0]}; correct it or path, or give the folder as images")


def _images_of(entry: Path, finder: ImageFolder, problems: Problems) -> Iterator[Path]:
    if entry.is_dir():
        yield from images_under(entry)
        return
    listed = ImageFolder(entry.parent, *finder.roots)
    for number, line in fields.numbered_lines(fields.read_text(entry)):
        with problems.of(f"{entry.name}, line {number}"):
            yield _located(line.strip('"'), listed)


def _read(
    source: Path,
    root: Path,
    files: list[Path],
    names: dict[int, str],
    points: bool,
    apart: Path | None = None,
) -> Dataset:
    """`apart` holds the labels, if they are not with the images under `root`."""
    problems, samples, finder = Problems(source), [], ImageFolder(Path(os.path.abspath(root)).parents[-1])
    class_ids, owners = {number: index for index, number in enumerate(names)}, dict[Path, Path]()
    cut = root / "truncated.txt"  # of `label`
    truncated = {line for _, line in fields.numbered_lines(fields.read_text(cut))} if cut.is_file() else ()
    for image in dict.fromkeys(files):
        with problems.of(name := relative_name(image, root)):
            size, instances = shown_size(image), []
            places = (apart / "images" / name, apart / name, image) if apart else (image,)
            if label := next(filter(None, (_label_of(x, finder) for x in places)), None):
                if (other := owners.setdefault(label, image)) != image:
                    raise ValueError(f"{other.name} has the same labels, {label.name}; remove or rename one")
                for number, line in fields.numbered_lines(fields.read_text(label)):
                    with problems.of(f"{relative_name(label, root)}, line {number}"):
                        instances.append(_instance(line.split()[: 5 if points else None], size, class_ids))
            samples.append(Sample(name, image, size, tuple(instances), exhaustive=name not in truncated))
    problems.raise_any()
    if files and not owners:
        raise ValueError(f"{source}: no image has labels; those of images/a.jpg belong in labels/a.txt")
    return Dataset(str(source), tuple(samples), tuple(Category(i, x, x) for i, x in names.items()))


def _label_of(image: Path, finder: ImageFolder) -> Path | None:
    """None for a background image."""
    parts = name_parts(os.path.abspath(image.with_suffix(".txt")))
    last = max((i for i, part in enumerate(parts) if part.lower() == "images"), default=None)
    moved = () if last is None else ((*parts[:last], x, *parts[last + 1 :]) for x in ("labels", "Labels"))
    return next(filter(None, map(finder.exact, (*moved, parts))), None)


def _instance(row: list[str], size: tuple[int, int], class_ids: dict[int, int]) -> Instance:
    if len(row) < 5 or len(row) % 2 == 0:
        raise ValueError(
            f"it has {len(row)} values; a row is a class and then a box's centre x, centre y, width and "
            "height, or each x and y of a polygon, with spaces between and no score"
        )
    if (number := fields.whole(row[0], "its class")) not in class_ids:
        raise ValueError(
            f"its class {number} has no name; the names are of {min(class_ids)} to {max(class_ids)}"
        )
    shares = [fields.number(x, "each coordinate") for x in row[1:]]
    if min(shares) < -_MOST_OVERHANG or max(shares) > 1 + _MOST_OVERHANG:
        raise ValueError("its coordinates must be fractions of the image's width and height, from 0 to 1")
    # Six decimals cannot hold a whole pixel, and its mask or its area's class could change.
    if len(shares) > 4:
        ring = [round(x * size[i % 2], 2) for i, x in enumerate(shares)]
        box = min(ring[::2]), min(ring[1::2]), max(ring[::2]), max(ring[1::2])
        return Instance(fields.on_image(box, size), class_ids[number], segmentation=[ring])
    if min(shares[2:]) < 0:
        raise ValueError("its box has a negative size")
    x1, y1, x2, y2 = (
        round((shares[i] + side * shares[i + 2]) * size[i], 2) for side in (-0.5, 0.5) for i in (0, 1)
    )
    return Instance(fields.on_image((x1, y1, x2, y2), size), class_ids[number])
