"""Writes GPTQ and AWQ checkpoints from their definitions, one field at a time."""

import json

import torch
from safetensors.torch import load_file, save_file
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


def write(
    folder,
    method="gptq",
    bits=4,
    group=32,
    shuffled=False,
    version="gptq",
    writer=None,
    symmetric=(),
    model=None,
):
    """Returns the dense model that the checkpoint stands for.

    `symmetric` holds the ends of the names of the layers whose zero points are the middle code.
    """
    model = (model or zoo.build(FAMILY)).requires_grad_(False)
    state = {name: each.clone() for name, each in model.state_dict().items()}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) or layer is model.get_output_embeddings():
            continue
        out_features, in_features = layer.weight.shape
        groups = torch.arange(in_features) // (group if group > 0 else in_features)
        groups = groups[torch.randperm(in_features)] if shuffled else groups
        codes = torch.randint(2**bits, (in_features, out_features))
        zeros = torch.randint(2**bits, (int(groups.max()) + 1, out_features))
        zeros[0, :4] = torch.tensor([0, 2**bits - 1, 0, 0])
        if name.endswith(symmetric):
            zeros.fill_(2 ** (bits - 1))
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
            if layer.bias is None:
                own["bias"] = torch.zeros(out_features).half()
        del state[f"{name}.weight"]
        state |= {
            f"{name}.{key}": each.contiguous() for key, each in {**own, "scales": scales}.items()
        }

    settings = {"quant_method": method, "bits": bits, "group_size": group}
    if method == "gptq":
        settings |= {"desc_act": shuffled, "sym": bool(symmetric), "checkpoint_format": version}
        settings["meta"] = {"quantizer": [writer]}
    else:
        settings |= {"version": "gemm", "zero_point": True}
    config = model.config.to_dict() | {"quantization_config": settings, "dtype": "float32"}
    config["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config))
    save_file(state, folder / "model.safetensors")
    return model


def write_dense(folder, model=None):
    model = model or zoo.build(FAMILY)
    model.save_pretrained(folder)
    return model


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_settings(folder, **changes):
    edit_config(folder, lambda config: config["quantization_config"].update(changes))


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()  # a model may still map it
    save_file(tensors, folder / "model.safetensors")


def add_tensors(folder, added):
    edit_tensors(folder, lambda tensors: tensors.update(added))
