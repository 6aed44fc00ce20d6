"""Replaces a folder's checkpoint, so that a kill at any point loses neither it nor the new one.

1. The new checkpoint is written to a draft, `.saving-*`, which its writer keeps locked.
2. The draft is renamed to `.unfinished-save`. From here on, the old checkpoint is given up.
3. The old files are removed, weights first, and the small new files are copied out.
4. The new weights are moved out. Until then, `.unfinished-save` is a whole checkpoint.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from fxweld.weights.checkpoints.files import INDEX, WEIGHTS

_DRAFT, _UNFINISHED = ".saving-", ".unfinished-save"
# An earlier checkpoint's files, in the order of their removal.
_OLD = (
    *(INDEX, WEIGHTS, "model-*-of-*.safetensors"),
    *("quantize_config.json", "quant_config.json", "quantization_config.json"),
    "generation_config.json",
)


def require_finished(folder: Path) -> None:
    unfinished = folder / _UNFINISHED
    if (unfinished / WEIGHTS).exists():
        raise ValueError(
            f"{folder}: a save was interrupted while it replaced the files. The new model is "
            f"whole: finish with fxweld.save(fxweld.load({str(unfinished)!r}), {str(folder)!r})."
        )
    if any(folder.glob(f"{_DRAFT}*")) and not (folder / "config.json").exists():
        raise ValueError(
            f"{folder}: the first save into it was interrupted, or is still running. "
            "Save the model again."
        )


def replace(folder: Path, files: dict[str, bytes], write_weights: Callable[[Path], None]) -> None:
    """If the new checkpoint cannot be written, the folder stays as it was, or stays absent."""
    for path in _old_files(folder, files):
        if path.is_dir():
            raise IsADirectoryError(f"Cannot replace {path}: it is a folder.")
    with contextlib.ExitStack() as stack:
        for absent in [path for path in (*reversed(folder.parents), folder) if not path.exists()]:
            absent.mkdir(exist_ok=True)
            stack.callback(_remove_if_empty, absent)
        with _locked(folder):
            draft = Path(tempfile.mkdtemp(dir=folder, prefix=_DRAFT))
            stack.enter_context(_locked(draft))
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            _remove_dead_drafts(folder)
        write_weights(draft / WEIGHTS)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        _flush(*draft.iterdir(), draft)
        with _locked(folder):
            _finish(folder)  # an earlier save that was killed
            draft.rename(folder / _UNFINISHED)
            _flush(folder)
            _finish(folder)


def _old_files(folder: Path, new_names: Iterable[str]) -> list[Path]:
    stale = [path for pattern in _OLD for path in sorted(folder.glob(pattern))]
    return [*stale, *(folder / name for name in new_names)]


def _finish(folder: Path) -> None:
    """Does steps 3 and 4, which can be repeated wherever they were cut short."""
    unfinished = folder / _UNFINISHED
    if (unfinished / WEIGHTS).exists():
        names = [path.name for path in unfinished.iterdir() if path.name != WEIGHTS]
        # Nothing is overwritten: a file may be mapped into memory, or be a link into a cache.
        for path in _old_files(folder, names):
            path.unlink(missing_ok=True)
        for name in names:
            shutil.copyfile(unfinished / name, folder / name)
        _flush(*(folder / name for name in names), folder)
        (unfinished / WEIGHTS).replace(folder / WEIGHTS)
        _flush(folder)
    if unfinished.exists():
        shutil.rmtree(unfinished)


def _remove_dead_drafts(folder: Path) -> None:
    """The system releases a lock when its process dies."""
    for draft in folder.glob(f"{_DRAFT}*/"):
        # It may be locked by a running save, be gone by now, or be another user's.
        not_ours = BlockingIOError, FileNotFoundError, PermissionError
        with contextlib.suppress(*not_ours), _locked(draft, waits=False):
            shutil.rmtree(draft)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path, waits: bool = True) -> Iterator[None]:
    """A lock on the folder itself leaves no file behind."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        yield


def _flush(*paths: Path) -> None:
    """Makes the steps reach the disk in their order, even if the power fails."""
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)
