"""`compile` and `uncompile`."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from fxweld import torch_private
from fxweld.backend import Backend
from fxweld.engine.forward import CompiledForward, Role
from fxweld.engine.loop import CompiledGenerate
from fxweld.engine.training import layers
from fxweld.tracing import Wrapper

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_Model = TypeVar("_Model", bound=nn.Module)


def compile(
    model: _Model, *, speculate: "bool | PreTrainedModel" = False, **backend_arguments: object
) -> _Model:
    """Compiles a transformers model in place, for calls of any batch size and length.

    It takes `Backend`'s arguments, but `recompute` is False unless it is given. The model may lie
    inside another module, as in a `PeftModel`.
    Each distinct layer is traced at the first call, and the result is kept on disk. A call that
    cannot be traced goes to `torch.compile` with that backend, and a warning says why, once.
    In training, the layers run as programs under autograd, and the head fuses with its loss.

    With `speculate`, `generate` guesses several tokens and checks them in one pass. The tokens stay
    the same. True guesses from the context and with a 4-bit copy; a smaller model guesses itself.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile takes a model, not {type(model).__name__}.")
    if not isinstance(speculate, bool) and not (
        isinstance(speculate, nn.Module) and _is_model(speculate)
    ):
        raise TypeError(
            f"speculate must be a bool or a transformers model, not {type(speculate).__name__}."
        )
    backend = Backend(**{"recompute": False} | backend_arguments)  # type: ignore[arg-type]
    uncompile(model)
    roots = list(_outermost_models(model))
    if not roots:
        reason = "it holds no transformers model"
        warnings.warn(
            f"fxweld.compile hands the model to torch.compile, because {reason}.", stacklevel=2
        )
        model.compile(backend=backend)
    for root in roots:
        for part, role in _roles(root).items():
            vars(part)["forward"] = CompiledForward(part, backend, vars(part).get("forward"), role)
        layers.install(root, backend)
        if root.can_generate():
            vars(root)["generate"] = CompiledGenerate(root, vars(root).get("generate"), speculate)
    return model


def uncompile(model: _Model) -> _Model:
    """Undoes `compile`, in place. A model that is not compiled stays as it is."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"uncompile takes a model, not {type(model).__name__}.")
    for module in model.modules():
        for name in ("forward", "generate"):
            if isinstance(wrapper := vars(module).get(name), Wrapper):
                del vars(module)[name]
                vars(module).update({name: wrapper.own} if wrapper.own else {})
    torch_private.drop_compiled_call(model)
    return model


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "can_generate")


def _outermost_models(module: nn.Module) -> Iterator["PreTrainedModel"]:
    if _is_model(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _roles(model: "PreTrainedModel") -> dict["PreTrainedModel", Role]:
    """The model, and any part of it that must have programs of its own."""
    if model.config.is_encoder_decoder:
        part, roles = model.get_encoder(), (Role.WHOLE, Role.ENCODER)
    elif model.config.get_text_config(decoder=True) is not model.config:
        part, roles = model.get_decoder(), (Role.MULTIMODAL, Role.WHOLE)
    else:
        return {model: Role.WHOLE}
    is_apart = part is not model and _is_model(part)
    return dict(zip((model, part), roles, strict=True)) if is_apart else {model: Role.WHOLE}
