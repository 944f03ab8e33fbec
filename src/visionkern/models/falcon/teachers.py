"""Vision encoders of transformers, such as DINOv2, DINOv3 and SigLIP, whose features a student learns."""

import inspect

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.checkpoint import Checkpoint
from ..borrowed import borrowing


class Teacher(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, source: str) -> None:
        super().__init__()
        checkpoint = Checkpoint(source)
        with borrowing(checkpoint) as transformers:
            model = transformers.AutoModel.from_pretrained(checkpoint.location, dtype=torch.float32)
        self.encoder = getattr(model, "vision_model", model).requires_grad_(False).eval()
        takes, config = inspect.signature(self.encoder.forward).parameters, self.encoder.config
        if "pixel_values" not in takes or "spatial_shapes" in takes or not hasattr(config, "patch_size"):
            raise checkpoint.error(
                "a teacher is a vision transformer of whole images, as facebook/dinov2-small is"
            )
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        self.dim, self._patch = config.hidden_size, config.patch_size
        stored = checkpoint.json("preprocessor_config.json")
        for name in "mean", "std":
            self.register_buffer(name, torch.tensor(stored.get(f"image_{name}", [0.5] * 3)))

    @torch.no_grad()
    def forward(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        """From [height, width, 3] in -1..1 to a feature for each of so many rows and columns, in a list."""
        planes = ((pixels * 0.5 + 0.5 - self.mean) / self.std).movedim(2, 0)[None]
        planes = F.interpolate(planes, [side * self._patch for side in grid], mode="bilinear", antialias=True)
        # Class tokens and registers come first.
        return self.encoder(pixel_values=planes, **self._options).last_hidden_state[0, -grid[0] * grid[1] :]


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Of one image's [patches, dim]: a cosine for each patch, and one for their mean."""
    student, teacher = student.float(), teacher.float()
    whole = F.cosine_similarity(student.mean(0), teacher.mean(0), 0)
    return 2 - F.cosine_similarity(student, teacher).mean() - whole
