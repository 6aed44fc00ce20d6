"""Fresh processes, in which CPU tensors stand in for a GPU's.

Triton chooses between compiling and interpreting when it is imported, so each needs a process.
"""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy
import torch

from fxweld.kernels.gpu.runtime import targets
from fxweld.proof import triton_private

CPU = torch.device("cpu")


def prepare_process(interpret: bool) -> None:
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    torch.set_num_threads(1)
    if interpret:
        numpy.seterr(all="ignore")  # as on a GPU, an infinity or a NaN is just a value
        triton_private.mend_interpreter()


def processes(count: int = 1, *, interpret: bool) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, prepare_process, (interpret,))


def simulating(target: str | targets.Target) -> contextlib.AbstractContextManager[object]:
    """Makes ops on CPU tensors take this target's route: its tiles, layouts and templates."""
    # torch's own attention would run on the CPU, and prove nothing.
    listed = targets.TARGETS[target] if isinstance(target, str) else target
    simulated = replace(listed, has_flash_attention=False)
    return mock.patch.object(targets, "target_of", return_value=simulated)


def is_active() -> bool:
    return targets.target_of(CPU) is not None
