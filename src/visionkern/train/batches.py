"""Which samples each step has. Everything follows from the seed and the step, so a run resumes anywhere."""

import functools
import random
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ..models.training.recipe import Example, Recipe

_READERS = 4


@functools.lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed} order {epoch}").sample(range(count), count)


def _example(recipe: Recipe[Example], place: int) -> Example:
    seed, samples = recipe.settings.seed, recipe.dataset.samples
    epoch, index = divmod(place, len(samples))
    progress = place // recipe.settings.batch_size / recipe.settings.steps
    sample = samples[_order(seed, epoch, len(samples))[index]]
    return recipe.example(sample, random.Random(f"{seed} {place}"), progress)


def batches(
    recipe: Recipe[Example], first_step: int, rank: int, processes: int, ahead: int
) -> Iterator[list[Example]]:
    """One process's share of each step's examples. Threads read `ahead` steps in advance."""
    size = recipe.settings.batch_size
    shares = (
        range(step * size + rank, (step + 1) * size, processes)
        for step in range(first_step, recipe.settings.steps)
    )
    if not ahead:
        yield from ([_example(recipe, place) for place in share] for share in shares)
        return
    waiting: deque[list[Future[Example]]] = deque()
    with ThreadPoolExecutor(_READERS) as pool:
        for share in shares:
            waiting.append([pool.submit(_example, recipe, place) for place in share])
            if len(waiting) > ahead:
                yield [future.result() for future in waiting.popleft()]
        yield from ([future.result() for future in futures] for futures in waiting)
