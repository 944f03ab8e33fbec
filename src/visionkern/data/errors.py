class CheckpointError(ValueError, OSError):
    """A checkpoint is missing, unreachable, damaged or of another kind."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
