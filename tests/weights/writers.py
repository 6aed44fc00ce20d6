"""Writes GPTQ and AWQ checkpoints from their definitions, one field at a time."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

from tests import zoo

FAMILY = zoo.Family(
    "llama",
    "K = 144 is ragged",
    {"hidden_size": 128, "intermediate_size": 144, "num_attention_heads": 4},
)
IDS = torch.arange(3, 12)[None]


def words(values, bits, order=None):
    """Packs along the last axis. `order` lists the columns that a word's fields hold."""
    count = 32 // bits
    total = sum(
        values[..., column::count].long() << bits * i
        for i, column in enumerate(order or range(count))
    )
    return total.to(torch.int32)


def write(folder, method="gptq", bits=4, group=32, shuffled=False, version="gptq", writer=None):
    """Returns the dense model that the checkpoint stands for."""
    model = zoo.build(FAMILY).requires_grad_(False)
    state = dict(model.state_dict())
    for name, layer in model.model.named_modules(prefix="model"):
        if not isinstance(layer, nn.Linear):
            continue
        features, depth = layer.weight.shape
        groups = torch.arange(depth) // (group if group > 0 else depth)
        groups = groups[torch.randperm(depth)] if shuffled else groups
        codes = torch.randint(2**bits, (depth, features))
        zeros = torch.randint(2**bits, (int(groups.max()) + 1, features))
        zeros[0, :4] = torch.tensor([0, 2**bits - 1, 0, 0])
        scales = ((torch.rand(zeros.shape) + 1) / 2**bits / 8).half()
        layer.weight.copy_(((codes - zeros[groups]) * scales[groups].float()).t())
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            own = {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order)}
        else:
            stored = words((zeros - int(version == "gptq")) % 2**bits, bits)
            if writer:
                stored = words(zeros, bits) - words(torch.ones_like(zeros), bits)
            own = {"qweight": words(codes.t(), bits).t(), "qzeros": stored, "g_idx": groups.int()}
            own["bias"] = torch.zeros(features).half()
        del state[f"{name}.weight"]
        state |= {
            f"{name}.{key}": each.contiguous() for key, each in {**own, "scales": scales}.items()
        }

    settings = {"quant_method": method, "bits": bits, "group_size": group}
    if method == "gptq":
        settings |= {"desc_act": shuffled, "sym": False, "checkpoint_format": version}
        settings["meta"] = {"quantizer": [writer]}
    else:
        settings |= {"version": "gemm", "zero_point": True}
    config = model.config.to_dict() | {"quantization_config": settings, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(state, folder / "model.safetensors")
    return model
