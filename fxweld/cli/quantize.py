"""`fxweld quantize`: saves a quantized model with its tokenizer, and says what that cost."""

import argparse
import os
from pathlib import Path

import torch

from fxweld.cli import loading
from fxweld.errors import UsageError
from fxweld.formats.encodings import ENCODINGS, SCHEMES
from fxweld.weights.calibration import blocks, divergence, text
from fxweld.weights.calibration.kernels import OurKernels
from fxweld.weights.checkpoints.files import WEIGHTS
from fxweld.weights.checkpoints.saving import save
from fxweld.weights.rounding import DEFAULT_GROUP
from fxweld.weights.traffic import bytes_held

_PASSAGES = 8


def run(args: argparse.Namespace) -> int:
    _require_usable(Path(args.folder), args.model)
    if args.quantize and not ENCODINGS[SCHEMES[args.quantize]].stored_as:
        raise UsageError(f"compressed-tensors has no {args.quantize}, so it cannot be saved.")
    if not args.quantize and args.group_size != DEFAULT_GROUP:
        raise UsageError("--group-size goes with --quantize, since calibration chooses its own.")
    model = loading.opened(args).to(loading.device(args)).eval()
    tokenizer = loading.tokenizer(args, model.config)
    original, _ = blocks.sharing_copy(model)
    loading.quantized(model, args, calibrate=not args.quantize, seed=args.seed)
    with loading.writing(args.folder) as folder:
        try:
            save(model, folder)
        except ValueError as error:
            raise UsageError(str(error)) from error
        tokenizer.save_pretrained(folder)
    before, after = bytes_held(original), bytes_held(model)
    # A tied head is stored twice, so the file may be the larger.
    print(
        f"{args.folder}: {(folder / WEIGHTS).stat().st_size / 1e6:,.1f} MB on disk. The weights "
        f"take {after / 1e6:,.1f} MB of memory, {after / before:.0%} of the model's."
    )

    # With another seed, this is text that calibration did not see.
    with torch.no_grad(), OurKernels():
        passages = text.written_by(original, args.seed ^ 1, lambda: None, _PASSAGES)
    mean, kept = divergence.between(
        *(divergence.logits_of(each, passages) for each in (original, model))
    )
    print(
        f"On {passages.numel():,} tokens that it wrote, the KL divergence is {mean:.3f}, "
        f"and {kept:.0%} of the top tokens are the same."
    )
    return 0


def _require_usable(folder: Path, source: str) -> None:
    """Refuses the folder now, and not after the long work whose result goes there."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"cannot write a folder at {str(folder)!r}.")
    if folder.is_dir() and os.path.isdir(source) and folder.samefile(source):
        raise UsageError(f"saving in {str(folder)!r} would replace the unquantized model.")
