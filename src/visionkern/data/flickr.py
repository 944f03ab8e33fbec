"""A Flickr30k Entities folder: Sentences/<id>.txt, Annotations/<id>.xml, and a list of ids for each split."""

import re
import unicodedata
from pathlib import Path

from . import fields
from .dataset import Box, Dataset, Instance, Sample
from .fields import Problems
from .folders import NamedImages, name_parts
from .splits import SplitError
from .voc import edges_of, parse_xml

_PHRASE = re.compile(r"\[/EN#(\d+)/\S+ ([^\[\]]+?) ?\]")
_NOT_VISUAL = 0


def read_flickr(folder: Path, images: NamedImages, split: str | None) -> Dataset:
    problems, samples = Problems(folder), []
    for image_id in _image_ids(folder, split, problems):
        sentences, annotations = folder / f"Sentences/{image_id}.txt", folder / f"Annotations/{image_id}.xml"
        with problems.of(f"image {image_id}"):
            if missing := [path for path in (sentences, annotations) if not path.is_file()]:
                raise ValueError(f"{missing[0]} is missing; add it, or take the image off the list")
            file_name, size, boxes = _read_boxes(annotations, problems)
            path = images.meant(f"{image_id}.jpg", filename=file_name)
            for index, (line_number, line) in enumerate(fields.numbered_lines(fields.read_text(sentences))):
                with problems.of(f"Sentences/{sentences.name}, line {line_number}"):
                    caption, phrases = parse_sentence(line)
                    instances = (Instance(b, spans=(span,)) for c, span in phrases for b in boxes.get(c, ()))
                    samples.append(Sample(f"{image_id}#{index}", path, size, tuple(instances), caption))
    problems.raise_any()
    return Dataset(str(folder), tuple(samples), ())


def parse_sentence(line: str) -> tuple[str, list[tuple[int, tuple[int, int]]]]:
    """The caption without its markup, and the chain and span of each visual phrase."""
    line = " ".join(unicodedata.normalize("NFC", line).split())
    caption, phrases, end = "", [], 0
    for match in _PHRASE.finditer(line):
        caption += line[end : match.start()]
        if (chain := int(match[1])) != _NOT_VISUAL:
            phrases.append((chain, (len(caption), len(caption) + len(match[2]))))
        caption, end = caption + match[2], match.end()
    caption += line[end:]
    if "/EN#" in caption:
        raise ValueError(f"a phrase must read [/EN#chain/type words], but the line is {line!r:.120}")
    return caption, phrases


def _image_ids(folder: Path, split: str | None, problems: Problems) -> list[str]:
    if split is None:
        return sorted(path.stem for path in (folder / "Sentences").glob("[!.]*.txt"))
    if not (listing := folder / f"{split}.txt").is_file():
        known = ", ".join(sorted(path.stem for path in folder.glob("*.txt"))) or "no lists"
        raise SplitError(f"{folder} has no {split}.txt to list that split; it has {known}")
    ids: dict[str, None] = {}
    for line_number, line in fields.numbered_lines(fields.read_text(listing)):
        image_id = "".join(name_parts(line)[-1:]).removesuffix(".jpg")
        with problems.of(f"{listing.name}, line {line_number}"):
            if image_id in ids:
                raise ValueError(f"image {image_id} is listed already; list it once")
            ids[image_id] = None
    return list(ids)


def _read_boxes(path: Path, problems: Problems) -> tuple[str | None, tuple[int, int], dict[int, list[Box]]]:
    """The image's name and size, and each chain's boxes."""
    try:
        root = parse_xml(path)
        size = fields.image_size(root.findtext("{*}size/{*}width"), root.findtext("{*}size/{*}height"))
    except ValueError as error:
        raise ValueError(f"Annotations/{path.name} must be XML with the image's size: {error}") from None
    boxes: dict[int, list[Box]] = {}
    for number, item in enumerate(root.iterfind("{*}object"), 1):
        with problems.of(f"Annotations/{path.name}, object {number}"):
            chains = [fields.whole(name.text, "name, a chain's id,") for name in item.iterfind("{*}name")]
            if not chains:
                raise ValueError("has no <name> with the id of its chain")
            for edges in item.iterfind("{*}bndbox"):
                # The files count from 1, and the official reader takes 1 from all four.
                x1, y1, x2, y2 = (edge - 1 for edge in edges_of(edges))
                box = fields.on_image((x1, y1, x2, y2), size)
                for chain in chains:
                    boxes.setdefault(chain, []).append(box)
    return root.findtext("{*}filename"), size, boxes
