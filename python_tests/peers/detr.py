"""transformers' DETR."""

import torch
import transformers

from .random_weights import randomise

LABELS = ["N/A", "cat", "dog", "Straße", "traffic light"]


def make(folder, tiny=True):
    """Writes a checkpoint on transformers' own ResNet, and returns the model and processor."""
    resnet = {"embedding_size": 16, "hidden_sizes": [32, 64, 256, 320], "depths": [2, 1, 2, 1]}
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    sizes = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in sizes.items()}
    config = transformers.DetrConfig(  # its defaults are DETR-R50's sizes
        backbone_config=transformers.ResNetConfig(out_features=["stage4"], **resnet if tiny else {}),
        id2label=dict(enumerate(LABELS)),
        **sizes | {"d_model": 64, "num_queries": 40} if tiny else {},
    )
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(config)
    randomise(model, lambda name: 3.0 if "decoder" in name and "q_proj" in name else 1.0)
    # Strong query embeddings and sharp attention keep a random model's queries apart.
    torch.nn.init.normal_(model.model.query_position_embeddings.weight, std=3)
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point():
            buffer.uniform_(0.5, 1.5) if name.endswith(("weight", "var")) else buffer.normal_(0, 0.1)
    short, long = (200, 280) if tiny else (800, 1333)
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": short, "longest_edge": long})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def predict(model, processor, image, threshold=0.5):
    outputs = model(**processor(image, return_tensors="pt").to(model.device, model.dtype))
    return processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])[0]
