from .source import Source


class MaskSamples(Source):
    pass
