"""Adapters that PEFT writes."""

import warnings

import peft
import torch

# The settings that the usual Florence-2 notebook gives.
AS_RELEASED = {
    "r": 8,
    "lora_alpha": 8,
    "use_rslora": True,
    "init_lora_weights": "gaussian",
    "target_modules": ["q_proj", "o_proj", "k_proj", "v_proj", "linear", "Conv2d", "lm_head", "fc2"],
}


@torch.no_grad()
def make(model, folder, **settings):
    """Puts an adapter into the model, changes all that it would train, and saves it. Returns PEFT's model."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tied weights
        adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted.eval()
