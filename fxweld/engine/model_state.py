"""A model as a program assumes it: its modules, their settings and its tensors."""

import copy
import functools

import torch
from torch import Tensor, nn

from fxweld import torch_private
from fxweld.engine.program import Source, UntraceableError
from fxweld.engine.snapshot import Snapshot
from fxweld.tracing import Wrapper
from fxweld.weights import packed_copies

# transformers and we keep these on a model for other ends than its forward. They are left out of
# the copy that is traced too, so a forward that did read one would be declined.
_UNREAD = (
    *("generation_config", "warnings_issued", "name_or_path", "save_pretrained", "generate"),
    *("_cache", "_compiled_call", "_last_compile_config", "_compiled_call_impl"),
)
# The hooks of the compiled module itself run around its forward, as they did before.
_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs"),
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"),
)


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.name = model, type(model).__name__
        self._modules = dict(model.named_modules())
        self._ignored: dict[int, tuple[str, ...]] = {}
        owns = []
        for module in self._modules.values():
            if hasattr(type(module), "from_pretrained"):
                self._ignored[id(module)] = _UNREAD
            if isinstance(wrapper := vars(module).get("forward"), Wrapper):
                owns.append(wrapper.own)
        self._ignored[id(model)] = (*_UNREAD, *_HOOKS, "forward")
        self.snapshot = Snapshot(self._ignored, opaque=(Wrapper,)).add(model).add(tuple(owns))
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
            for hook in torch_private.forward_hooks(module) if path else ():
                # transformers' own hooks only collect the outputs that a call asks for.
                if getattr(hook, "__module__", "") != "transformers.utils.output_capturing":
                    return f"`{path}` has a hook"
            if path and torch_private.uncompiled(module) is not module:
                return f"`{path}` is compiled by torch.compile"
            if "_hf_hook" in vars(module):
                return "accelerate dispatches it over devices"
        return None

    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self.snapshot.tensors)

    def tensor(self, source: Source) -> Tensor:
        tensor = self.snapshot.tensors[source.place]
        return packed_copies.packed_copy_of(tensor) if source.kind == "packed" else tensor

    def copy(self) -> nn.Module:
        """Copies the modules, but shares the tensors. The copy is not compiled."""
        if self.obstacle:
            raise UntraceableError(self.obstacle)
        copies = {module: object.__new__(type(module)) for module in self._modules.values()}
        memo: dict[int, object] = {id(tensor): tensor for tensor in self.snapshot.tensors}
        memo |= {id(module): each for module, each in copies.items()}
        for module, each in copies.items():
            left_out = self._ignored.get(id(module), ())
            attributes = {k: v for k, v in vars(module).items() if k not in left_out}
            if isinstance(forward := vars(module).get("forward"), Wrapper):
                attributes.pop("forward", None)
                attributes |= {"forward": forward.own} if forward.own else {}
            attributes |= {name: {} for name in _HOOKS if name in left_out}
            vars(each).update(copy.deepcopy(attributes, memo))
        return copies[self.model]
