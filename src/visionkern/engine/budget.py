"""How an engine's memory is divided, and which requests it can never hold."""

from ..runtime.device import free_memory_of, memory_of
from .pages import PAGE_SIZE, CacheLayout
from .request import Request

DEFAULT_MEMORY = 4 << 30

_CARD_SHARE = 0.4  # of its free memory; the rest is for activations, graphs and other models
_FEATURE_SHARE = 8  # an eighth of the budget
_MOST_PAGES = (2**31 - 1) // PAGE_SIZE


class Budget:
    """Without `memory` it is the default, or half of a smaller device, or a share of a larger card."""

    def __init__(self, layout: CacheLayout, memory: int | None) -> None:
        self._page_bytes, self._given, whole = layout.page_bytes, memory, memory_of(layout.device)
        default = max(min(DEFAULT_MEMORY, whole // 2), int(_CARD_SHARE * free_memory_of(layout.device)))
        self.bytes = min(memory, whole) if memory else default
        self.feature_bytes, self.pages = self.bytes // _FEATURE_SHARE, self._pages_in(self.bytes)
        # All that is kept of images outside the pool.
        self.beside_pool = (
            self.feature_bytes + self.pages * PAGE_SIZE * layout.features * layout.dtype.itemsize
        )

    def _pages_in(self, size: int) -> int:
        return min((size - size // _FEATURE_SHARE) // self._page_bytes, _MOST_PAGES)

    def check(self, request: Request) -> None:
        """Refuses a request that could not finish even alone.

        Falcon's defaults need more than half of a small device, so one beam may take the whole default.
        """
        beams = request.settings.num_beams
        stretched = self._pages_in(DEFAULT_MEMORY) if self._given is None and beams == 1 else 0
        most = max(self.pages, stretched)
        if request.most_pages > most:
            needed = request.most_pages * self._page_bytes * _FEATURE_SHARE // (_FEATURE_SHARE - 1) + 1
            options = f"{'num_beams, ' if beams > 1 else ''}image_size or max_new_tokens"
            raise ValueError(
                f"this request could need memory={needed:,} bytes, but the model was loaded with "
                f"{self.bytes:,}; raise that, or lower {options}"
            )
