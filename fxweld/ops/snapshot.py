"""snapshot: a copy that no compiler removes.

Our ops save some tensors for backward that eager does not, so a caller may rightly overwrite them
first. A plain clone would not help: Inductor drops it, and saves a view that autograd cannot check.
"""

import torch
from torch import Tensor

from fxweld.ops.library import LIBRARY

LIBRARY.define("snapshot(Tensor x) -> Tensor")
OP = torch.ops.fxweld.snapshot.default


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


LIBRARY.impl(OP, _copy, "CompositeExplicitAutograd")
torch.library.register_fake(OP, _copy, lib=LIBRARY)
torch.library.register_autograd(OP, lambda ctx, grad: grad, lib=LIBRARY)
