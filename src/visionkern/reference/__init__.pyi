# A public reference has the name and the signature of its op, and a test holds it to that.
from ..ops import *  # noqa: F403
