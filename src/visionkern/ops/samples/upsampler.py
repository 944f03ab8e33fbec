from .source import Source


class UpsamplerSamples(Source):
    pass
