"""Florence-2's tasks: what each asks, and what form its answer has."""

import re
from dataclasses import dataclass
from typing import Literal

Form = Literal["text", "region_text", "boxes", "phrases", "quads", "polygons", "boxes_or_polygons"]


@dataclass(frozen=True)
class Task:
    template: str  # {} stands for what the task takes
    form: Form
    takes: Literal["prompt", "region"] | None = None


TASKS = {
    "<CAPTION>": Task("What does the image describe?", "text"),
    "<DETAILED_CAPTION>": Task("Describe in detail what is shown in the image.", "text"),
    "<MORE_DETAILED_CAPTION>": Task("Describe with a paragraph what is shown in the image.", "text"),
    "<OCR>": Task("What is the text in the image?", "text"),
    "<OCR_WITH_REGION>": Task("What is the text in the image, with regions?", "quads"),
    "<OD>": Task("Locate the objects with category name in the image.", "boxes"),
    "<DENSE_REGION_CAPTION>": Task("Locate the objects in the image, with their descriptions.", "boxes"),
    "<REGION_PROPOSAL>": Task("Locate the region proposals in the image.", "boxes"),
    "<CAPTION_TO_PHRASE_GROUNDING>": Task("Locate the phrases in the caption: {}", "phrases", "prompt"),
    "<OPEN_VOCABULARY_DETECTION>": Task("Locate {} in the image.", "boxes_or_polygons", "prompt"),
    "<REFERRING_EXPRESSION_SEGMENTATION>": Task("Locate {} in the image with mask", "polygons", "prompt"),
    "<REGION_TO_SEGMENTATION>": Task("What is the polygon mask of region {}", "polygons", "region"),
    "<REGION_TO_CATEGORY>": Task("What is the region {}?", "region_text", "region"),
    "<REGION_TO_DESCRIPTION>": Task("What does the region {} describe?", "region_text", "region"),
    "<REGION_TO_OCR>": Task("What text is in the region {}?", "region_text", "region"),
    "generate": Task("{}", "text", "prompt"),  # for the prompts that a fine-tune was taught
}

# The processor has no sentence for these, so the model reads the tag itself.
PROMPTGEN_TASKS = {
    tag: Task(tag, "text")
    for tag in (
        "<GENERATE_TAGS>",
        "<ANALYZE>",
        "<MIXED_CAPTION>",
        "<MIXED_CAPTION_PLUS>",
        "<GENERATE_PROMPT>",
    )
}
_ALL_TASKS = TASKS | PROMPTGEN_TASKS

# Each common name stands for whichever of its tasks takes what the caller gave.
COMMON_NAMES = {
    "detect": ("<OD>", "<OPEN_VOCABULARY_DETECTION>"),
    "ground": ("<CAPTION_TO_PHRASE_GROUNDING>",),
    "segment": ("<REFERRING_EXPRESSION_SEGMENTATION>", "<REGION_TO_SEGMENTATION>"),
    "caption": ("<CAPTION>", "<REGION_TO_DESCRIPTION>"),
    "ocr": ("<OCR>", "<REGION_TO_OCR>"),
}

_WORDS = {None: "the image alone", "prompt": "a prompt", "region": "region=(x1, y1, x2, y2)"}


def split_tag(prompts: list[str]) -> tuple[str, list[str]] | None:
    """The task and the texts of prompts that start with a tag, as the released processors take them."""
    miswritten = "|".join(tag for tag in _ALL_TASKS if tag[0] == "<")
    starts = [re.match(rf"\s*(<[A-Z]\w+>|(?i:{miswritten}))", prompt) for prompt in prompts]
    if not (tag := next((start[1] for start in starts if start), None)):
        return None
    if tag not in _ALL_TASKS:
        raise ValueError(
            f"{tag} is no tag of Florence-2 or PromptGen; task='generate' sends a fine-tune's own prompt "
            "as it is, and task='<OPEN_VOCABULARY_DETECTION>' takes it as the name of an object"
        )
    texts = [prompt[start.end() :].strip() for prompt, start in zip(prompts, starts, strict=True) if start]
    if {start and start[1] for start in starts} != {tag} or (len(texts) > 1 and not all(texts)):
        raise ValueError(f"a call runs one task; give {tag} as task, or as the only prompt")
    return tag, [text for text in texts if text]


def find_task(name: str, has_prompt: bool, has_region: bool) -> Task:
    given: list[str | None] = [what for what, has in (("prompt", has_prompt), ("region", has_region)) if has]
    given = given or [None]
    choices = [_ALL_TASKS[tag] for tag in COMMON_NAMES.get(name, (name,))]
    for task in choices:
        if given == [task.takes]:
            return task
    takes = " or ".join(_WORDS[task.takes] for task in choices)
    raise ValueError(
        f"the task {name} takes {takes}, but was given {' and '.join(_WORDS[what] for what in given)}"
    )
