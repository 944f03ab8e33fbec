"""Reads a labelled data set of any format that we know, and checks it before anything runs."""

import os
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

from .coco import read_coco
from .dataset import Dataset
from .fields import Problems
from .flickr import read_flickr
from .folders import ImageFolder
from .images import open_image

PathLike = str | os.PathLike[str]

_IMAGE_FOLDERS = "images", "flickr30k-images"
_SIDEWAYS = 5, 6, 7, 8  # EXIF orientations


def read_dataset(path: PathLike, images: PathLike | None = None, split: str | None = None) -> Dataset:
    """Reads COCO, LVIS or MDETR JSON, a folder that holds `<split>.json`, or a Flickr30k Entities folder.

    `images` is the folder of the images: by default `images/` beside the file, or else the file's folder.
    `split` picks a folder's file or list, or a file's images by their `split` field.
    One ValueError names every bad annotation. No image is opened: `check_images` does that.
    """
    path = Path(path).expanduser()
    finder = ImageFolder(*image_roots(path if path.is_dir() else path.parent, images))
    if not path.is_dir():
        dataset = read_coco(path, finder, split)
    elif (path / "Sentences").is_dir():
        dataset = read_flickr(path, finder, split)
    elif split is not None and (path / f"{split}.json").is_file():
        dataset = read_coco(path / f"{split}.json", finder, None)
    else:
        dataset = read_coco(_only_file(path, split), finder, split)
    if not dataset.samples:
        raise ValueError(f"{dataset.source} lists no images")
    return dataset


def image_roots(folder: Path, images: PathLike | None) -> list[Path]:
    """Where the images of the annotations in `folder` may be."""
    if images is None:
        return [*(folder / name for name in _IMAGE_FOLDERS if (folder / name).is_dir()), folder]
    if not (root := Path(images).expanduser()).is_dir():
        raise ValueError(f"{images} is not a folder; give the folder that holds the images")
    return [root]


def check_images(dataset: Dataset) -> None:
    """Names every image that is missing, or not of its annotated size when upright. Reads only headers."""
    problems = Problems(dataset.source)
    for (path, size), id_ in {(s.path, s.size): s.id for s in dataset.samples}.items():
        with problems.of(f"image {id_}"):
            if (found := _upright_size(path)) != size:
                turned = found == size[::-1]
                raise ValueError(
                    f"{path} is {found[0]} x {found[1]} when upright, but is annotated as {size[0]} x "
                    f"{size[1]}; " + ("check its EXIF orientation" if turned else "use the image as labelled")
                )
    problems.raise_any()


def _only_file(folder: Path, split: str | None) -> Path:
    files = sorted(folder.glob("[!.]*.json"))
    if not files:
        raise ValueError(f"{folder} holds no JSON file, nor the Sentences folder of Flickr30k Entities")
    if len(files) > 1:
        missing = "" if split is None else f"no {split}.json, but "
        names = ", ".join(file.name for file in files)
        raise ValueError(f"{folder} holds {missing}{names}; give one of them, or its name as the split")
    return files[0]


def _upright_size(path: Path) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise ValueError(f"{path} is missing; give the folder that holds the images")
    try:
        opened = open_image(path)
    except Exception as error:  # Pillow's readers raise every kind
        raise ValueError(f"{path} is not an image that Pillow reads: {error}") from None
    with opened as image, suppress(Exception):  # no orientation, or a damaged block
        # PNG's own getexif decodes the pixels, and Pillow has turned a TIFF's size already.
        if image.format != "TIFF" and Image.Image.getexif(image)[ExifTags.Base.Orientation] in _SIDEWAYS:
            return image.height, image.width
    return opened.size
