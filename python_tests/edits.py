"""Whatever PyTorch lets a user do to a module. The same seed makes the same edit to a copy of it."""

import random

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

_LEAVES = nn.Linear, nn.Conv2d, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm2d, nn.Embedding


def bent(value):
    """The first float tensor in a layer's inputs or outputs, changed."""
    if torch.is_tensor(value):
        return value * 0.75 + 0.05 if value.is_floating_point() else value
    if not isinstance(value, tuple | list) or not value:
        return value
    parts = [bent(value[0]), *value[1:]]
    return value._make(parts) if hasattr(value, "_make") else type(value)(parts)


class Wrapper(nn.Module):
    """It hides the layer's attributes, and is in training mode until it is told otherwise."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return bent(self.inner(x))


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


def _hook(layer, *_):
    return layer.register_forward_hook(lambda _, inputs, output: bent(output))


def _pre_hook(layer, *_):
    return layer.register_forward_pre_hook(lambda _, inputs: bent(inputs))


def _global_hook(layer, *_):
    return nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: bent(output) if module is layer else None
    )


def _subclass(layer, *_):
    base = type(layer)
    layer.__class__ = type("Mine", (base,), {"forward": lambda *a, **k: bent(base.forward(*a, **k))})


def _own_forward(layer, *_):
    real = layer.forward
    layer.forward = lambda *args, **options: bent(real(*args, **options))


def _swap(layer, root, name, _):
    root.set_submodule(name, Wrapper(layer).train(layer.training))


def _eps(layer, *_):
    layer.eps = 0.3


def _padding_mode(layer, *_):
    layer.padding_mode = "replicate"


def _dilation(layer, *_):
    layer.dilation, layer.padding = (2, 2), tuple(2 * side for side in layer.padding)
    layer._reversed_padding_repeated_twice = [2 * side for side in layer._reversed_padding_repeated_twice]


def _bias(layer, *_):
    layer.bias = nn.Parameter(torch.full((len(layer.weight),), 0.3)) if layer.bias is None else None


def _parametrize(layer, *_):
    parametrize.register_parametrization(layer, "weight", Halved())


def _prune(layer, *_):
    layer.weight.data = layer.weight.data.contiguous()  # torch cannot prune a channels-last weight
    prune.l1_unstructured(layer, "weight", 0.3)


def _write(layer, root, name, chance):
    """A row of a weight or a buffer, through `.data`."""
    own = [x for x in (*layer.parameters(False), *layer.buffers(False)) if x.is_floating_point() and x.ndim]
    if own:
        rows = chance.choice(own).data
        rows[chance.randrange(len(rows))] += 0.5


def _reorder(layer, *_):
    layer.weight.data.copy_(layer.weight.data.flip(0))


def _replace_data(layer, *_):
    layer.weight.data = layer.weight.data * 0.5


def _is_called(layer):
    return type(layer).forward is not nn.Module.forward


def _is_leaf(layer):
    return isinstance(layer, _LEAVES) and layer._parameters.get("weight") is not None


def _is_padded(layer):
    return isinstance(layer, nn.Conv2d) and layer.kernel_size[0] == 2 * layer.padding[0] + 1 > 1


EDITS = {
    **dict.fromkeys((_hook, _pre_hook, _global_hook, _subclass, _own_forward), _is_called),
    **dict.fromkeys((_swap, _parametrize, _prune, _reorder, _replace_data), _is_leaf),
    **dict.fromkeys((_padding_mode, _dilation), _is_padded),
    _eps: lambda layer: hasattr(layer, "eps"),
    _bias: lambda layer: type(layer) in (nn.Linear, nn.Conv2d),
    _write: lambda layer: next(layer.parameters(False), None) is not None,
}


def edit_alike(roots, edit, seed, stack):
    """Makes an edit to the same random layer of each root, and says which. `stack` removes the hooks."""
    names = [name for name, layer in roots[0].named_modules() if EDITS[edit](layer)]
    if not names:
        return None
    name = random.Random(seed).choice(names)
    for root in roots:
        if handle := edit(root.get_submodule(name), root, name, random.Random(seed)):
            stack.callback(handle.remove)
    return f"{edit.__name__} of {name!r}, seed {seed}"
