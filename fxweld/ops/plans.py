"""A plan is a sequence that is parsed once and then run many times. sequence.py has its format.

It holds its own tensors, and has two more steps. `input` stands for the next tensor of each run.
`narrow`, a tensor, an axis and two places is a view whose start and length are the run's numbers at
those places. With `one_region`, the threads start once for the whole run.
"""

import torch

from fxweld.ops.library import LIBRARY

LIBRARY.define("prepare_plan(Tensor[] tensors, str program, bool one_region) -> int")
LIBRARY.define("run_plan(int plan, Tensor(a!)[] inputs, int[] numbers) -> ()")
LIBRARY.define("release_plan(int plan) -> ()")
PREPARE = torch.ops.fxweld.prepare_plan.default
RUN = torch.ops.fxweld.run_plan.default
RELEASE = torch.ops.fxweld.release_plan.default


def input_step() -> str:
    return "input "


def narrow_step(index: int, axis: int, start_place: int, length_place: int) -> str:
    return f"narrow {index} {axis} {start_place} {length_place} "
