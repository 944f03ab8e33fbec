"""transformers' Florence-2, and its files in both layouts."""

import json
import re

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from .random_weights import randomise

TINY = {
    "side": 160,  # no stage is a whole number of windows
    "vision": {"embed_dim": [32, 64, 96, 128], "depths": [1, 1, 2, 1], "projection_dim": 64},
    "text": {"d_model": 64, "layers": 2, "attention_heads": 2, "ffn_dim": 256},
}
BASE = {
    "side": 768,
    "vision": {"embed_dim": [128, 256, 512, 1024], "depths": [1, 1, 9, 1], "projection_dim": 768},
    "text": {"d_model": 768, "layers": 6, "attention_heads": 12, "ffn_dim": 3072},
}
LARGE = {
    "side": 768,
    "vision": {"embed_dim": [256, 512, 1024, 2048], "depths": [1, 1, 9, 1], "projection_dim": 1024},
    "text": {"d_model": 1024, "layers": 12, "attention_heads": 16, "ffn_dim": 4096},
}
RELEASED_SEARCH = {
    "num_beams": 3,
    "no_repeat_ngram_size": 3,
    "early_stopping": True,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 2,
    "decoder_start_token_id": 2,
}
_ADDED = (
    "<od> </od> <ocr> </ocr> LOCATIONS <cap> </cap> <ncap> </ncap> <dcap> </dcap> <grounding> </grounding> "
    "<seg> </seg> <sep> <region_cap> </region_cap> <region_to_desciption> </region_to_desciption> <proposal> "
    "</proposal> <poly> </poly> <and>"
).replace("LOCATIONS", " ".join(f"<loc_{i}>" for i in range(1000)))
_PARSERS = (
    "pure_text ocr bboxes polygons phrase_grounding description_with_bboxes description_with_polygons "
    "description_with_bboxes_or_polygons"
)


def small_tokenizer():
    """Byte-level BPE with few merges: it needs no download, and a random model often picks a location."""
    trained = ByteLevelBPETokenizer()
    words = "Locate the objects in the image. What is the region? A cat and a dog with a red car."
    trained.train_from_iterator([words], 400, 1, False, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    return Tokenizer.from_str(trained.to_str())


def wide_tokenizer():
    """The small one, filled up to the size of BART's."""
    stored = json.loads(small_tokenizer().to_str())
    words = stored["model"]["vocab"]
    words |= {f"word{i}": i for i in range(len(words), 50265)}
    return Tokenizer.from_str(json.dumps(stored))


def real_tokenizer():
    return Tokenizer.from_file(hf_hub_download("facebook/bart-large-cnn", "tokenizer.json"))


def make_processor(tokenizer, side):
    stored = json.loads(tokenizer.to_str())["model"]
    text = transformers.BartTokenizer(vocab=stored["vocab"], merges=[tuple(m) for m in stored["merges"]])
    text.add_tokens([*_ADDED.split(), "<image>"], special_tokens=True)
    text.image_token, text.image_token_id = "<image>", text.convert_tokens_to_ids("<image>")
    images = transformers.CLIPImageProcessorPil(
        size={"height": side, "width": side},
        do_center_crop=False,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
        image_seq_length=(side // 32) ** 2 + 1,
    )
    parsers = {name: {} for name in _PARSERS.split()}
    return transformers.Florence2Processor(images, text, post_processor_config=parsers)


def make(folder, sizes, tokenizer, *, padding=0, tied=True, seed=0):
    """Writes a native checkpoint, and returns the model and processor. `padding` adds unused token rows."""
    processor = make_processor(tokenizer, sizes["side"])
    image_token = processor.tokenizer.image_token_id
    heads = [dim // 32 for dim in sizes["vision"]["embed_dim"]]
    text = {
        f"{half}_{k}": v
        for half in ("encoder", "decoder")
        for k, v in sizes["text"].items()
        if k != "d_model"
    }
    text |= {
        "model_type": "bart",
        "d_model": sizes["text"]["d_model"],
        "vocab_size": image_token + 1 + padding,
    }
    config = transformers.Florence2Config(
        vision_config=sizes["vision"] | {"num_heads": heads, "num_groups": heads},
        text_config=text,
        image_token_id=image_token,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(seed)
    model = transformers.Florence2ForConditionalGeneration(config)
    # Doubling makes a small BART depend on its input, and would make a deep one chaotic.
    randomise(model, lambda name: 2.0 if "language_model" in name and sizes is TINY else 1.0)
    model.generation_config.update(**RELEASED_SEARCH)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    # We leave the untrained rows out of the softmax, as Microsoft's model has none. The peer must too.
    untrained = torch.arange(text["vocab_size"]) >= image_token
    model.lm_head.register_forward_hook(
        lambda module, inputs, logits: logits.masked_fill(untrained, -torch.inf)
    )
    return model, processor


def read(folder, untied=False):
    """PEFT asks for an `untied` head before it merges an adapter into one."""
    model = transformers.Florence2ForConditionalGeneration.from_pretrained(folder)
    if untied:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def generate(model, processor, image, prompt, **options):
    inputs = processor(images=image, text=prompt, return_tensors="pt").to(model.device, model.dtype)
    return model.generate(**inputs, **options)[0].tolist()


def microsoft_name(name):
    attention = "window_attn" if "spatial_block" in name else "channel_attn"
    for old, new in (
        (r"^model\.(multi_modal_projector\.)?", ""),
        (r"(convs\.\d)\.conv", r"\1.proj"),
        (r"(_block\.conv\d)", r"\1.fn.dw"),
        (r"(window|channel)_attn", r"\1_attn.fn"),
        (r"norm1", f"{attention}.norm"),
        (r"ffn\.", "ffn.fn.net."),
        (r"norm2", "ffn.norm"),
        (r"image_position_embed", "image_pos_embed"),
        (r"^language_model", "language_model.model"),
        (r"^lm_head", "language_model.lm_head"),
    ):
        name = re.sub(old, new, name)
    return name


def write_microsoft(native, folder, tokenizer):
    """The native checkpoint as microsoft/Florence-2-* stores it: no added tokens, and other names."""
    folder.mkdir(exist_ok=True)
    config = json.loads((native / "config.json").read_text())
    rows = config["image_token_id"]
    tensors = {"language_model.final_logits_bias": torch.zeros(1, rows)}
    for name, tensor in load_file(native / "model.safetensors").items():
        name = microsoft_name(name)
        if name == "image_projection.weight":
            name, tensor = "image_projection", tensor.T
        tensors[name] = (tensor[:rows] if "shared" in name else tensor).contiguous()
    save_file(tensors, folder / "model.safetensors")

    vision = config["vision_config"]
    vision["dim_embed"] = vision.pop("embed_dim")
    vision["image_pos_embed"] = {
        "type": "learned_abs_2d",
        "max_pos_embeddings": vision.pop("max_position_embeddings"),
    }
    vision["visual_temporal_embedding"] = {"max_temporal_embeddings": vision.pop("max_temporal_embeddings")}
    vision["model_type"] = ""
    text = config["text_config"] | RELEASED_SEARCH | {"vocab_size": rows, "max_length": 20}
    # The top-level ids are wrong, as in OmniParser's fine-tune.
    top = {"model_type": "florence2", "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
    (folder / "config.json").write_text(json.dumps(top | {"vision_config": vision, "text_config": text}))
    images = json.loads((native / "processor_config.json").read_text())["image_processor"]
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "generation_config.json").write_text(json.dumps({"num_beams": 3, "early_stopping": False}))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
