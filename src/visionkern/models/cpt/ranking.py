"""From the colour words' logits to regions in order."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from ...data.result import Result
from .painting import groups_of, tinted_copy
from .regions import Regions
from .scorer import Scorer, ask
from .settings import Cloze, Settings


def evidence(
    scorer: Scorer,
    image: Image.Image,
    regions: Regions,
    texts: Sequence[Cloze],
    settings: Settings,
    batch_size: int,
) -> Tensor:
    """[texts, regions]: each region's colour's logit, or with `contrast` its log-odds within its copy."""
    groups = groups_of(regions, settings)
    values = torch.empty(len(texts), len(regions), dtype=torch.float32)
    for start in range(0, len(groups), batch_size):
        batch = groups[start : start + batch_size]
        copies = [tinted_copy(image, regions[members], settings) for members in batch]
        logits = ask(scorer, copies, texts, settings.words).cpu()
        for members, row in zip(batch, logits.unbind(1), strict=True):
            shown = row[:, : len(members)]
            values[:, members] = _log_odds(shown, row[:, -1:]) if settings.contrast else shown
    return values


def rank(
    regions: Regions, values: Tensor, expressions: Sequence[str], contrast: bool, threshold: float
) -> Result:
    """Each expression's regions in turn, best first."""
    scores = values.sigmoid() if contrast else values.softmax(1)
    order = values.argsort(dim=1, descending=True, stable=True)  # scores would tie at 0 and 1
    class_ids, places = (scores.gather(1, order) >= threshold).nonzero().unbind(1)
    indices = order[class_ids, places]
    kept, labels = regions[indices.tolist()], [expressions[i] for i in class_ids.tolist()]
    return Result(
        boxes=kept.boxes,
        scores=scores[class_ids, indices],
        class_ids=class_ids.contiguous(),
        labels=labels,
        masks=kept.masks,
        spans=[[(len(label) - len(label.lstrip()), len(label.rstrip()))] for label in labels],
    )


def _log_odds(shown: Tensor, none: Tensor) -> Tensor:
    """Each colour against the copy's other colours and "none": for one colour, their difference."""
    count = shown.shape[1]
    rivals = torch.cat([shown, none], 1)[:, None].expand(-1, count, -1)
    return shown - rivals.masked_fill(torch.eye(count, count + 1, dtype=torch.bool), -torch.inf).logsumexp(2)
