"""Falcon Perception and Falcon OCR: one transformer over image patches and text."""

import torch

from ..record import Family, Option, Release

KINDS = (  # what OCR reads an image as
    *("text", "formula", "table", "caption", "footnote"),
    *("list-item", "page-footer", "page-header", "section-header", "title"),
)
_SIZES = "perception", "perception-300m", "perception-tiny", "ocr", "ocr-tiny"

FAMILY = Family(
    __name__,
    "Falcon",
    model_types=("falcon_perception", "falcon_ocr"),
    # Falcon's own loader reads only the architecture, so its fine-tunes may name nothing else.
    architectures={
        "falcon_perception": "FalconPerceptionForSegmentation",
        "falcon_ocr": "FalconOCRForCausalLM",
    },
    releases={
        "falcon-perception": Release("tiiuae/Falcon-Perception"),
        "falcon-perception-300m": Release("tiiuae/Falcon-Perception-300M"),
        "falcon-ocr": Release("tiiuae/Falcon-OCR", "fe757d59ecd79d4d68760162306a70a015761ad9"),  # v1.5
        "falcon-ocr-v1": Release("tiiuae/Falcon-OCR", "42ec56b72a23984ac059e7c8a6d397a8529423fe"),
    },
    loader="variants:load_falcon",
    gpu_dtype=torch.bfloat16,  # it overflows float16
    stack="falcon-perception",
    quantizable=dict.fromkeys(("int8", "float16"), ("layers.*", "output")),
    predict_options=(
        Option("mask_threshold", "float", "the probability above which a pixel is inside"),
        Option("duplicate_distance", "float", "keep centres this share of a side apart"),
        Option("min_image_size", "int", "enlarge an image whose short side is less"),
        Option("max_pixels", "int", "the most pixels that the model sees"),
        Option("upsample_ratio", "int", "pixels of a mask to a patch: 1, 2, 4, 8 or 16"),
        Option("pool_image", "switch", "shrink the image before upsampling"),
        Option("kind", "text", "what OCR reads the image as", choices=KINDS),
        Option("loop_tokens", "int", "cut OCR off once so many tokens only repeat, such as 512"),
        Option("layout", "switch", "read a page region by region, as Markdown"),
        Option("layout", "model", "--layout, with this PP-DocLayoutV3", spelling="--layout-model"),
    ),
    recipes={
        "Falcon Perception": "perception_recipe:FalconPerceptionRecipe",
        "Falcon Perception 300M": "perception_recipe:FalconPerceptionRecipe",
        "Falcon OCR": "ocr_recipe:FalconOcrRecipe",
    },
    train_options=(
        Option("queries", "int", "the most for an image (8)"),
        Option("text_encoder", "model", "the sentence encoder that finds hard negatives, or none"),
        Option("blur", "float", "spread a location's target over this share of its bins"),
        Option("stage", "text", "of the published training (2)", choices=("distil", "1", "2", "3", "all")),
        Option("teachers", "model", "a vision encoder to distil", repeated=True, spelling="--teacher"),
        Option("gram", "float", "the weight of the loss that holds features near the first ones (0)"),
        Option(
            "muon",
            "text",
            "a part that Muon trains, in place of AdamW (heads; from scratch the backbone too)",
            choices=("backbone", "heads", "none"),
            repeated=True,
        ),
        Option("upsample_ratio", "int", "pixels of a mask to a patch (4)", choices=(2, 4, 8, 16)),
        Option("upsampled", "float", "the share of images that train the upsampler (1)"),
    ),
    untrained={f"falcon-{size}": "untrained:untrained" for size in _SIZES},
)
