"""Counts the bytes that a decode step must read, which set a floor under its time."""

import torch

from fxweld.weights.experts import QuantExperts, is_experts, stack_names
from fxweld.weights.layers import QuantModule


def weights_read(model: torch.nn.Module) -> list[torch.Tensor]:
    """Returns every weight but the embedding tables, of which a step reads only one row.

    A table that is tied to the head counts, once. So does every routed expert, chosen or not.
    """
    read: dict[int, torch.Tensor] = {
        id(parameter): parameter
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding)
        for parameter in module.parameters(recurse=False)
    }
    for layer in model.modules():
        if isinstance(layer, QuantModule) and not isinstance(layer, torch.nn.Embedding):
            read |= {id(part): part for part in layer.buffers()}
    return list(read.values())


def bytes_held(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def bytes_a_token(model: torch.nn.Module) -> int:
    """Of routed experts, only as many count as a token chooses."""
    config, unread = getattr(model, "config", None), 0
    chosen = config and getattr(config.get_text_config(), "num_experts_per_tok", None)
    for module in model.modules() if chosen else ():
        if isinstance(module, QuantExperts) or is_experts(module):
            count = len(getattr(module, stack_names(module)[0]))
            unread += bytes_held(module) * max(count - int(chosen or 0), 0) // count
    return sum(weight.nbytes for weight in weights_read(model)) - unread
