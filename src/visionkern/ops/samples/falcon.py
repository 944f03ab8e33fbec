from .source import Source


class FalconSamples(Source):
    pass
