"""A model as a program assumes it: its modules, their settings and its tensors."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fxweld import torch_private
from fxweld.engine import stacks
from fxweld.engine.program import Source, UntraceableError
from fxweld.engine.snapshot import Snapshot
from fxweld.tracing import Wrapper
from fxweld.weights import packed_copies

# transformers and we keep these on a model for other ends than its forward. They are left out of
# the copy that is traced too, so a forward that did read one would be declined.
_UNREAD = (
    *("generation_config", "warnings_issued", "name_or_path", "save_pretrained", "generate"),
    *("_cache", "_compiled_call", "_last_compile_config", "_compiled_call_impl"),
    *("get_output_embeddings", "_original_forward"),
)
# The hooks of the compiled module itself run around its forward, as they did before.
_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs"),
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"),
)


# A layer's own forward decides on checkpointing, outside its program.
_CHECKPOINTING = "gradient_checkpointing", "_gradient_checkpointing_func"
# These are transformers' own. One collects the outputs that a call asks for, and the other matters
# only to gradients.
_COLLECTING = "transformers.utils.output_capturing"
_REQUIRING_GRADIENTS = "make_inputs_require_grad"


def _is_harmless(hook: object) -> bool:
    module, name = (getattr(hook, each, "") for each in ("__module__", "__name__"))
    is_stock = module.startswith(("transformers.", "peft."))
    return module == _COLLECTING or (is_stock and name.startswith(_REQUIRING_GRADIENTS))


class ModelState:
    def __init__(
        self,
        model: nn.Module,
        own: Callable[..., object] | None,
        indices: Sequence[tuple[str, str]] | None = None,
    ) -> None:
        """`own` is the forward that the instance had. A layer has `indices`: the paths and the
        names of the attributes that hold its index, in which alone it may differ from the others.
        """
        self.model, self.name, self.indices, self._own = model, type(model).__name__, indices, own
        self._modules = dict(model.named_modules())
        self._ignored: dict[int, tuple[str, ...]] = {}
        owns = [own]
        for module in self._modules.values():
            if hasattr(type(module), "from_pretrained"):
                self._ignored[id(module)] = _UNREAD
            if module is not model and isinstance(wrapper := vars(module).get("forward"), Wrapper):
                owns.append(wrapper.own)
        if is_layer := indices is not None:
            self._ignored |= stacks.labels(model)
        self._ignored[id(model)] = (*_UNREAD, *_HOOKS, "forward", *_CHECKPOINTING * is_layer)
        for path, name in indices or ():
            if path in self._modules:
                owner = id(self._modules[path])
                self._ignored[owner] = (*self._ignored.get(owner, ()), name)
        # FSDP gathers a layer's weights anew for each call, and a layer's program keeps no address.
        snapshot = Snapshot(self._ignored, opaque=(Wrapper,), with_addresses=not is_layer)
        self.snapshot = snapshot.add(model).add(tuple(owns))
        self.digest = self.snapshot.digest

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why no call of this model can be traced."""
        for tensor in self.snapshot.tensors:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                return f"it holds a {type(tensor).__name__}, as a sharded or a sparse model does"
            if tensor.is_meta:
                return "some of its weights are offloaded, or not loaded"
        for path, module in self._modules.items():
            hooks = *torch_private.forward_hooks(module), *torch_private.backward_hooks(module)
            if path and not all(map(_is_harmless, hooks)):
                return f"`{path}` has a hook"
            if path and torch_private.uncompiled(module) is not module:
                return f"`{path}` is compiled by torch.compile"
            if "_hf_hook" in vars(module):
                return "accelerate dispatches it over devices"
        return None

    @functools.cached_property
    def collected(self) -> set[object]:
        """The names of the outputs, such as "attentions", that its submodules' hooks put aside."""
        modules = (module for path, module in self._modules.items() if path)
        hooks = (hook for each in modules for hook in torch_private.forward_hooks(each))
        own = (hook for hook in hooks if getattr(hook, "__module__", "") == _COLLECTING)
        return {inspect.getclosurevars(hook).nonlocals.get("key") for hook in own}

    def tensor(self, source: Source) -> Tensor:
        tensor = self.snapshot.tensors[source.place]
        return packed_copies.packed_copy_of(tensor) if source.kind == "packed" else tensor

    def copy(self) -> nn.Module:
        """Copies the modules, but shares the tensors. The copy is not compiled."""
        if self.obstacle:
            raise UntraceableError(self.obstacle)
        copies = {module: object.__new__(type(module)) for module in self._modules.values()}
        memo: dict[int, object] = {
            id(each): each for each in (*self.snapshot.tensors, *self.snapshot.machinery)
        }
        memo |= {id(module): each for module, each in copies.items()}
        for module, each in copies.items():
            left_out = self._ignored.get(id(module), ())
            attributes = {k: v for k, v in vars(module).items() if k not in left_out}
            forward = vars(module).get("forward")
            if module is self.model or isinstance(forward, Wrapper):
                own = self._own if module is self.model else cast(Wrapper, forward).own
                attributes.pop("forward", None)
                attributes |= {"forward": own} if own else {}
            attributes |= {name: {} for name in _HOOKS if name in left_out}
            vars(each).update(copy.deepcopy(attributes, memo))
        return copies[self.model]
