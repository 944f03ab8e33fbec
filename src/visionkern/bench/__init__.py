"""Microbenchmarks: any callable, or an op at any shape beside its peers and its roofline bound."""

from .calls import Called, shapes_called
from .measure import Timing, time_op
from .timer import Times, time_call, time_calls

__all__ = ["Called", "Times", "Timing", "shapes_called", "time_call", "time_calls", "time_op"]
