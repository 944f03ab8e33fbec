"""Non-maximum suppression of boxes."""

from .source import Source


class NmsSamples(Source):
    pass
