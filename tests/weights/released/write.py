"""Writes the files beside this one. Run it where `fxweld` imports the release in question."""

from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import fxweld
from tests.weights.released.embedding import ScaledEmbedding

HERE = Path(__file__).parent
IDS = torch.arange(3, 8)[None]
FOLDERS = {"int4": True, "int8": False, "fp8": False}  # each scheme, and whether its head is tied


def layers(scheme):
    """Returns an embedding subclass that is tied to a head, with a Conv1D and a linear between."""
    table, head = ScaledEmbedding(8, 32), nn.Linear(32, 8, bias=False)
    head.weight = table.weight
    model = nn.Sequential(table, Conv1D(16, 32), nn.Linear(16, 32), head)
    fxweld.quantize(model, scheme, activations=None)
    return model


def prepacked():
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8))
    fxweld.prepack(model)
    return model


def llama(scheme):
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tied = FOLDERS[scheme]
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied)
    model = transformers.LlamaForCausalLM(config).eval()
    fxweld.quantize(model, scheme, activations=None)
    return model


@torch.no_grad()
def main():
    torch.manual_seed(0)
    models = {scheme: layers(scheme) for scheme in FOLDERS} | {"prepacked": prepacked()}
    outputs = {name: model(IDS) for name, model in models.items()}
    torch.save(models, HERE / "pickles.pt")
    torch.save({name: model.state_dict() for name, model in models.items()}, HERE / "states.pt")
    for scheme in FOLDERS:
        fxweld.save(model := llama(scheme), HERE / scheme)
        outputs[f"{scheme}/"] = model(IDS).logits
    torch.save(outputs, HERE / "outputs.pt")


if __name__ == "__main__":
    main()
