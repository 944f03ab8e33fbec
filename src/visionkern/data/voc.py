"""Pascal VOC: an XML file for each image, in Annotations/ or beside it."""

from pathlib import Path
from xml.etree import ElementTree

from . import fields, splits
from .dataset import Box, Dataset, Instance, Sample, categories_of
from .fields import Problems
from .folders import NamedImages, files_in, images_under, name_parts
from .images import IMAGE_SUFFIXES, shown_size

_Object = tuple[str, Box, bool]  # its name, its box, and whether it is difficult


def xml_files(folder: Path) -> list[Path]:
    inside = (
        x for x in sorted(folder.iterdir()) if x.name.lower() in ("annotations", "labels") and x.is_dir()
    )
    return next(filter(None, (files_in(x, ".xml") for x in (*inside, folder))), [])


def read_voc(folder: Path, images: NamedImages, split: str | None) -> Dataset:
    problems, read = Problems(folder), []
    beside: dict[str, list[Path]] = {}
    for image in (x for root in images.roots for x in images_under(root, deep=False)):
        beside.setdefault(name_parts(image.stem)[-1], []).append(image)
    for path in _of_split(folder, split, problems):
        with problems.of(place := path.relative_to(folder).as_posix()):
            root = parse_xml(path)
            # Files are often renamed in pairs, and then the name inside is stale.
            named, twins = root.findtext("{*}filename", "").strip(), beside.get(name_parts(path.stem)[-1])
            image = (
                min(twins, key=lambda x: x.name != named)
                if twins
                else images.meant(named or f"{path.stem}.jpg")
            )
            sides = [root.findtext(f"{{*}}size/{{*}}{side}", "").strip() for side in ("width", "height")]
            unsized = {*sides} & {"", "0"} and image.is_file()
            size, objects = shown_size(image) if unsized else fields.image_size(*sides), []
            for number, item in enumerate(root.iterfind("{*}object"), 1):
                with problems.of(f"{place}, object {number}"):
                    objects.append(_object(item, size))
            read.append((image, size, objects))
    problems.raise_any()
    categories, ids = categories_of(x[0] for *_, objects in read for x in objects)
    samples = (
        Sample(
            path.name, path, size, tuple(Instance(box, ids[name], crowd=hard) for name, box, hard in objects)
        )
        for path, size, objects in read
    )
    return Dataset(str(folder), tuple(samples), categories)


def parse_xml(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(fields.read_bytes(path))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(f"not XML: {error}") from None
    if root.tag.rpartition("}")[2] != "annotation":
        raise ValueError(
            f"it holds <{root.tag}>, where Pascal VOC has <annotation>; export VOC, COCO or YOLO"
        )
    return root


def edges_of(box: ElementTree.Element) -> Box:
    """As they are written."""
    x1, y1, x2, y2 = (fields.number(box.findtext(f"{{*}}{x}"), x) for x in ("xmin", "ymin", "xmax", "ymax"))
    if x2 < x1 or y2 < y1:
        raise ValueError("its box has a negative size; it needs xmin <= xmax and ymin <= ymax")
    return x1, y1, x2, y2


def _object(item: ElementTree.Element, size: tuple[int, int]) -> _Object:
    if (box := item.find("{*}bndbox")) is None:
        raise ValueError("it has no <bndbox>")
    x1, y1, x2, y2 = edges_of(box)
    corners = fields.on_image((max(x1 - 1, 0), max(y1 - 1, 0), x2, y2), size)  # its pixels count from 1
    difficult = fields.flag(item.findtext("{*}difficult", "").replace("Unspecified", ""), "difficult")
    return fields.name(item.findtext("{*}name", ""), "its name"), corners, difficult


def _of_split(folder: Path, split: str | None, problems: Problems) -> list[Path]:
    files = {name_parts(x.stem)[-1]: x for x in xml_files(folder)}
    # Beside each list of images lies one for each class, as dog_train.txt.
    lists = {
        x.stem: x for x in files_in(folder / "ImageSets/Main", ".txt") if "_" not in x.stem or x.stem == split
    }
    if split is None and not any(splits.usual_name(name) in splits.USUAL for name in lists):
        return [*files.values()]
    listing, found = lists[splits.chosen(split, lists, folder)], []
    for number, line in fields.numbered_lines(fields.read_text(listing)):
        name = name_parts(line)[-1:] or ("",)
        stem = name[0].rpartition(".")[0] if name[0].lower().endswith((*IMAGE_SUFFIXES, ".xml")) else name[0]
        with problems.of(f"{listing.name}, line {number}"):
            if stem not in files:
                raise ValueError(f"there is no {stem}.xml; add it, or take the image off the list")
            found.append(files[stem])
    return [*dict.fromkeys(found)]
