"""The `fxweld` command."""

import argparse
import importlib
import math
import sys
from collections.abc import Sequence

from fxweld.bench.suites import SUITES
from fxweld.errors import BuildError, UsageError
from fxweld.formats.encodings import SCHEMES
from fxweld.weights.rounding import DEFAULT_GROUP


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)


def _temperature(text: str) -> float:
    if not (float(text) == 0 or 1e-4 <= float(text) < math.inf):
        raise argparse.ArgumentTypeError(f"must be 0, or at least 0.0001, not {text!r}")
    return float(text)


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, not {text!r}")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2**64, not {text!r}")
    return int(text)


def is_text(text: str) -> bool:
    """Python keeps the bytes that it could not decode as surrogates, which no tokenizer takes."""
    return text == text.encode(errors="ignore").decode()


def _text(text: str) -> str:
    if not is_text(text):
        raise argparse.ArgumentTypeError("must be text in UTF-8")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fxweld", description="A torch.compile backend.")
    commands = parser.add_subparsers(dest="command", required=True)

    device = argparse.ArgumentParser(add_help=False)
    device.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    model = argparse.ArgumentParser(add_help=False, parents=[device])
    model.add_argument(
        "model", metavar="MODEL", help="a Hugging Face hub id, a folder, or a .gguf file"
    )
    model.add_argument("--gguf-file", metavar="NAME", help="open this GGUF file of MODEL")
    model.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), help="default: the checkpoint's"
    )
    model.add_argument(
        "--adapter",
        action=argparse.BooleanOptionalAction,
        help="whether to apply a PEFT adapter that lies beside the weights",
    )
    model.add_argument("--quantize", choices=SCHEMES, help="round the weights first")
    model.add_argument(
        "--group-size",
        type=int,
        choices=(32, 64, 128),
        default=DEFAULT_GROUP,
        help="the largest group",
    )
    model.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="modules that --quantize leaves, such as lm_head; may be repeated",
    )
    model.add_argument(
        "--activations",
        choices=("auto", "none", "int8", "fp8"),
        default="auto",
        help="round them beside quantized weights; auto: to int8, on a CPU",
    )

    text = argparse.ArgumentParser(add_help=False, parents=[model])
    text.add_argument("--system", type=_text, metavar="TEXT", help="a system message")
    text.add_argument(
        "--speculate", action="store_true", help="guess tokens ahead; the text stays the same"
    )
    text.add_argument("--temperature", type=_temperature, metavar="T", help="default: 0, greedy")
    text.add_argument(
        "--top-p", type=_share, metavar="P", help="sample from this share of the mass"
    )
    text.add_argument("--seed", type=_seed, metavar="N", help="makes sampling repeatable")

    generate = commands.add_parser("generate", parents=[text], help="answer or continue a prompt")
    generate.add_argument("prompt", type=_text, metavar="PROMPT")
    generate.add_argument("--max-new-tokens", type=_positive, default=128, metavar="N")

    chat = commands.add_parser("chat", parents=[text], help="chat, a line at a time")
    chat.add_argument("--max-new-tokens", type=_positive, default=1024, metavar="N")

    quantize = commands.add_parser(
        "quantize",
        parents=[model],
        help="save a model in 4 bits, with calibration, or as --quantize rounds it",
    )
    quantize.add_argument("folder", metavar="FOLDER")
    quantize.add_argument(
        "--seed", type=_seed, default=0, metavar="N", help="of calibration's text"
    )

    explain = commands.add_parser("explain", parents=[model], help="say what fuses, and why not")
    explain.add_argument("--batch", type=_positive, default=1, metavar="N")
    explain.add_argument("--prompt-tokens", type=_positive, default=64, metavar="N")
    explain.add_argument("--json", action="store_true", help="print the reports as JSON")
    explain.add_argument("--html", metavar="FILE", help="also write them as one page, with graphs")

    bench = commands.add_parser("bench", parents=[device], help="time fxweld beside its peers")
    bench.add_argument(
        "--only",
        action="append",
        choices=SUITES,
        metavar="SUITE",
        help=f"run this suite alone; may be repeated: {', '.join(SUITES)}",
    )
    bench.add_argument("--json", metavar="FILE", help="also write the figures to this file")
    bench.add_argument("--chart", metavar="FILE", help="draw each peer against the floor, as a PNG")
    bench.add_argument(
        "--tune", action="store_true", help="search tiles for this GPU, and keep the fastest"
    )
    bench.add_argument(
        "--survey", metavar="FOLDER", help="measure what matters most here, into a page; it resumes"
    )
    bench.add_argument(
        "--minutes", type=_positive, metavar="N", help="the survey's time; 30 by default"
    )

    check = commands.add_parser("check", parents=[device], help="prove every op on this machine")
    check.add_argument(
        "--all-targets",
        action="store_true",
        help="also prove every GPU target, as far as that needs no GPU; takes some minutes",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return importlib.import_module(f"fxweld.cli.{args.command}").run(args)
    except (UsageError, BuildError) as error:
        print(f"fxweld: {error}", file=sys.stderr)
        return 2
