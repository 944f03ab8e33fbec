"""What decides the outcome of a run. A run resumes only under the same."""

from dataclasses import dataclass

from ...checks import expect_number

FLIPS = ("none", "horizontal", "both")
PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}  # to Accelerate's names


@dataclass(frozen=True)
class Settings:
    """A family adds its own in a subclass. A run's state stores them by name."""

    steps: int
    batch_size: int = 16  # of all the processes together
    learning_rate: float = 1e-4
    frozen: tuple[str, ...] = ()
    image_size: tuple[int, int] | None = None
    flips: str = "none"
    dropout: float = 0.1
    precision: str = "float32"
    seed: int = 0
    lora: int = 0  # the adapters' rank, or 0 to train the weights themselves
    queries: int = 1  # the most that an image is asked at one visit
    text_encoder: str | None = None
    blur: float = 0  # the deviation of a location's target, as a share of its bins

    def __post_init__(self) -> None:
        expect_number("the number of steps", self.steps, 1, 10**9, whole=True)
        expect_number("the batch size", self.batch_size, 1, 1 << 16, whole=True)
        expect_number("the learning rate", self.learning_rate, 1e-12, 1)
        expect_number("the rank of LoRA", self.lora, 0, 4096, whole=True)
        expect_number("the number of queries", self.queries, 1, 4096, whole=True)
        for name in "dropout", "blur":
            expect_number(name, getattr(self, name), 0, 0.9)
        for side in self.image_size or ():
            expect_number("each side of the image size", side, 32, 8192, whole=True)
