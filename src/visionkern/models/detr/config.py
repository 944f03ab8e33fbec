"""DETR's sizes. The defaults are DETR-R50's, and the names are those of transformers' config."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..config import from_keys

_TIMM_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3], "resnet152": [3, 8, 36, 3]}
# Of COCO's 91 ids, these have no box. Checkpoints call them so, or "N/A".
_NOT_IN_COCO = {0: "N/A", 12: "street sign", 26: "hat", 29: "shoe", 30: "eye glasses", 45: "plate"}
_NOT_IN_COCO |= {66: "mirror", 68: "window", 69: "desk", 71: "door", 83: "blender"}


@dataclass(frozen=True)
class BackboneConfig:
    depths: list[int] = field(default_factory=lambda: [3, 4, 6, 3])
    hidden_sizes: list[int] = field(default_factory=lambda: [256, 512, 1024, 2048])
    embedding_size: int = 64


@dataclass(frozen=True)
class DetrConfig:
    labels: list[str]
    resnet: BackboneConfig = field(default_factory=BackboneConfig)
    d_model: int = 256
    num_queries: int = 100
    encoder_layers: int = 6
    decoder_layers: int = 6
    encoder_attention_heads: int = 8
    decoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    decoder_ffn_dim: int = 2048
    activation_function: str = "relu"
    dropout: float = 0.1
    activation_dropout: float = 0.0

    @property
    def untrained(self) -> list[int]:
        """The classes that are only gaps in COCO's numbering, if the labels are COCO's."""
        if self.labels[1:2] + self.labels[90:91] != ["person", "toothbrush"]:
            return []
        return [i for i, name in _NOT_IN_COCO.items() if self.labels[i] in (name, "N/A")]

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> "DetrConfig":
        backbone = config.get("backbone_config") or {}
        dilated = config.get("dilation") or backbone.get("output_stride") not in (None, 32)
        if dilated or config.get("position_embedding_type", "sine") != "sine":
            raise ValueError("dilated backbones (DC5) and learned positions are not supported")
        if backbone.get("model_type") == "resnet":
            if backbone.get("downsample_in_first_stage") or backbone.get("downsample_in_bottleneck"):
                raise ValueError("the ResNet must halve its grid in the 3x3 convolutions of stages 2 to 4")
            if backbone.get("hidden_act", "relu") != "relu":
                raise ValueError(f"the ResNet's hidden_act must be relu, not {backbone['hidden_act']}")
            resnet = from_keys(BackboneConfig, backbone)
        else:
            name = backbone.get("backbone") or backbone.get("architecture")
            name = name or config.get("backbone") or "resnet50"
            if (depths := _TIMM_DEPTHS.get(name.partition(".")[0])) is None:
                raise ValueError(f"the backbone is {name}, not one of {', '.join(_TIMM_DEPTHS)}")
            resnet = BackboneConfig(depths)
        # transformers leaves out id2label when it has its default of two classes.
        stored = config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"})
        names = {int(i): str(name) for i, name in stored.items()}
        labels = [names.get(i, f"LABEL_{i}") for i in range(len(names))]
        return from_keys(cls, config | {"labels": labels, "resnet": resnet})

    def to_json(self) -> dict[str, Any]:
        sizes = asdict(self)
        backbone = {"model_type": "resnet", "out_features": ["stage4"], **sizes.pop("resnet")}
        labels = dict(enumerate(sizes.pop("labels")))
        head = {"model_type": "detr", "architectures": ["DetrForObjectDetection"]}
        return head | sizes | {"backbone_config": backbone, "id2label": labels}
