"""The bytes that a decode step must read, which set its floor."""

from typing import Any

import torch


def weights_read(model: Any) -> list[torch.Tensor]:
    """Every parameter but the embedding tables, of which a step reads one row.

    A table that is tied to the head counts, once. So does every routed expert, chosen or not.
    """
    read = {
        id(parameter): parameter
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding)
        for parameter in module.parameters(recurse=False)
    }
    return list(read.values())


def bytes_a_token(model: Any) -> int:
    return sum(weight.nbytes for weight in weights_read(model))
