"""The files from which transformers builds its Florence2Processor."""

from dataclasses import asdict

from ...data.saving import as_json
from ..config import Preprocessing
from ..steps import Size
from .parse import STOP_PHRASES
from .vocabulary import IMAGE_TOKEN, Vocabulary

_PARSERS = "pure_text", "ocr", "bboxes", "polygons", "description_with_bboxes", "description_with_polygons"


def image_token(vocabulary: Vocabulary, rows: int) -> tuple[str, int]:
    """What marks an image's slots. Microsoft's weights have no row for <image>, so an idle one stands in."""
    ids = ((token, vocabulary.tokenizer.token_to_id(token)) for token in (IMAGE_TOKEN, "<mask>", "<unk>"))
    return next(((token, id_) for token, id_ in ids if id_ is not None and id_ < rows), (IMAGE_TOKEN, rows))


def processor_files(
    vocabulary: Vocabulary, marker: str, preprocessing: Preprocessing, size: Size, image_tokens: int
) -> dict[str, str]:
    kind = {"processor_class": "Florence2Processor"}
    images = asdict(preprocessing) | {"size": {"width": size[0], "height": size[1]}, "do_center_crop": False}
    images |= {"image_processor_type": "CLIPImageProcessor", "image_seq_length": image_tokens}
    tokens = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    tokens |= {"tokenizer_class": "PreTrainedTokenizerFast", "image_token": marker}
    parsers: dict[str, object] = {name: {} for name in (*_PARSERS, "description_with_bboxes_or_polygons")}
    parsers["phrase_grounding"] = {"banned_grounding_tokens": sorted(STOP_PHRASES)}
    return {
        "tokenizer.json": vocabulary.tokenizer.to_str(),
        "tokenizer_config.json": as_json(kind | tokens),
        "preprocessor_config.json": as_json(kind | images),
        "processor_config.json": as_json({**kind, "post_processor_config": parsers}),
    }
