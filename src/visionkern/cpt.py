"""Colorful Prompt Tuning: grounding by tinting regions and asking a model for an object's colour."""

from .models.cpt.florence2 import Florence2Scorer
from .models.cpt.predictor import CPT
from .models.cpt.scorer import Scorer
from .models.cpt.search import search_alpha, search_colors
from .models.cpt.settings import PALETTE, Cloze, Settings
from .models.cpt.tuning import tune
from .models.cpt.vilt import ViltScorer

__all__ = [
    "CPT",
    "PALETTE",
    "Cloze",
    "Florence2Scorer",
    "Scorer",
    "Settings",
    "ViltScorer",
    "search_alpha",
    "search_colors",
    "tune",
]
