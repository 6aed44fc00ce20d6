"""The C++ kernels: built at first use, once for each instruction set, and cached.

They are several libraries, so that a model waits for the quantized or the recurrent kernels, for
the glue between matmuls, or for attention's gradients, to compile only if it needs them.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock

from fxweld import torch_private
from fxweld.errors import BuildError

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
# These mirror constants of the C++ headers. The bindings refuse a scratch buffer that is too small.
_SMALL_M, PADDING = 32, 32  # kSmallM and kPadding of runtime.h
QUANT_PADDING = 128  # kQuantPadding of quant.h
_TILE_ROWS, _KEY_BLOCK = 192, 192  # kTileRows and kKeyBlock of attention.h
_BACKWARD_BLOCK = 64  # kBackwardBlock of backward.h
# One thread's GEMM needs this many floats of scratch: kProductWorkspace of training.h.
PRODUCT_WORKSPACE = 384 * (384 + 2 * 128)
GEMM_ROWS = 96  # kGemmRows of matmul/bindings.h
CORE, QUANT, RECURRENT, GLUE, BACKWARD = "core", "quant", "recurrent", "glue", "backward"
# The starts of the names of each further library's ops and source files.
_PREFIXES = {
    QUANT: ("quant",),
    RECURRENT: ("recurrent", "causal_conv", "gated_delta", "selective_update"),
    GLUE: ("glue", "pointwise", "rout", "dispatch", "combine", "add_lora"),
    BACKWARD: ("attention_backward",),
}


@dataclass(frozen=True)
class InstructionSet:
    capability: str  # at::vec's name for it
    lanes: int
    flags: tuple[str, ...] = ()


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")
INSTRUCTION_SETS = {
    "generic": InstructionSet("DEFAULT", 8, ("-Wno-psabi",)),
    "avx2": InstructionSet("AVX2", 8, _AVX2),
    "avx512": InstructionSet("AVX512", 16, _AVX512),
    "avx512_vnni": InstructionSet("AVX512", 16, (*_AVX512, "-mavx512vnni")),
    "avx512_bf16": InstructionSet("AVX512", 16, (*_AVX512, "-mavx512vnni", "-mavx512bf16")),
    "neon": InstructionSet("DEFAULT", 4),
    "neon_bf16": InstructionSet("DEFAULT", 4, ("-march=armv8.2-a+fp16+bf16+dotprod",)),
}


@functools.cache
def instruction_set() -> str:
    """Names the best instruction set that this processor has and ATEN_CPU_CAPABILITY allows."""
    features = torch.cpu.get_capabilities()
    if platform.machine() in ("aarch64", "arm64"):
        return "neon_bf16" if features.get("bf16") else "neon"
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        if not features.get("avx512_vnni"):
            return "avx512"
        return "avx512_bf16" if features.get("avx512_bf16") else "avx512_vnni"
    return "avx2" if capability == "AVX2" else "generic"


@functools.cache
def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Says whether the processor has Intel's AMX, which torch uses and our kernels do not."""
    name = {torch.bfloat16: "amx_bf16", torch.float16: "amx_fp16"}.get(dtype)
    return bool(name and torch.cpu.get_capabilities().get(name))


@functools.cache
def aten_is_faster(dtype: torch.dtype) -> bool:
    """Says whether torch's matmul of many rows beats ours.

    Without instructions for bf16, oneDNN emulates them on AVX-512, at a fifth of our GEMM's speed.
    """
    is_emulated = dtype == torch.bfloat16 and instruction_set() in ("avx512", "avx512_vnni")
    return torch_private.aten_is_vectorized(dtype) and not is_emulated


@functools.cache
def gemm_is_faster(dtype: torch.dtype) -> bool:
    """Says whether training takes our GEMM, which can also add to fp32 sums."""
    on_arm = instruction_set().startswith("neon") and torch_private.aten_is_vectorized(dtype)
    return not (dtype == torch.float32 or on_arm or has_matrix_unit(dtype))


def staging_size(rows: int, k: int, padding: int = PADDING) -> int:
    """Returns the floats of scratch for x [rows, k]. A symbolic row count gets the maximum."""
    staged_rows = min(rows, _SMALL_M) if isinstance(rows, int) else _SMALL_M
    return staged_rows * _padded(k, padding)


def attention_row_size(value_dim: int) -> int:
    """Returns the floats in one query row's running result, as `row_size` of attention.h does."""
    return _padded(value_dim) + PADDING


def attention_workspace_size(head_dim: int, value_dim: int) -> int:
    """Returns one thread's floats of scratch, as `workspace_size` of attention.h does."""
    staged_keys = _KEY_BLOCK * (_padded(head_dim) + _padded(value_dim, 64))
    return staged_keys + _TILE_ROWS * (_padded(head_dim) + attention_row_size(value_dim))


def backward_workspace_size(tokens: int, head_dim: int) -> int:
    """Returns one thread's floats of scratch, as `backward_workspace_size` of backward.h does."""
    rows = _padded(tokens, _BACKWARD_BLOCK) + _BACKWARD_BLOCK
    return rows * (5 * _padded(head_dim) + 2) + 3 * _BACKWARD_BLOCK**2


def _padded(size: int, multiple: int = PADDING) -> int:
    return (size + multiple - 1) // multiple * multiple


def compile_flags(name: str) -> list[str]:
    chosen = INSTRUCTION_SETS[name]
    return [
        *("-std=c++20", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch_private.uses_cxx11_abi())}",
        f"-DCPU_CAPABILITY={chosen.capability}",
        f"-DCPU_CAPABILITY_{chosen.capability}",
        *chosen.flags,
        *("-isystem", str(_TORCH / "include")),
    ]


def _compiler() -> list[str]:
    command = shlex.split(
        os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    )
    if not shutil.which(command[0]):
        raise BuildError(
            f"fxweld builds its CPU kernels at first use, but the C++ compiler {command[0]!r} "
            "was not found: install one, or name it in CXX."
        )
    return command


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(
            f"{command[0]} could not build fxweld's CPU kernels, which need C++20:\n{result.stderr}"
        )


def part_of(name: str) -> str:
    """The library that has the op or the source file of this name."""
    name = name.removeprefix("fxweld::")
    return next((part for part, starts in _PREFIXES.items() if name.startswith(starts)), CORE)


def build(name: str, part: str = CORE) -> Path:
    """Returns a shared library for this instruction set, and builds it unless it is cached."""
    flags = compile_flags(name)
    digest = hashlib.sha256(repr((torch.__version__, flags)).encode())
    for source in sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")]):
        digest.update(source.read_bytes())
    try:
        folder = Path(torch_private.compile_cache_folder()) / "fxweld"
        library = folder / f"{name}-{part}-{digest.hexdigest()[:16]}.so"
        if not _is_intact(library):
            folder.mkdir(exist_ok=True)
            # The system releases the lock of a process that is killed.
            with FileLock(library.with_suffix(".lock")):
                if not _is_intact(library):
                    _compile(flags, part, library)
    except OSError as error:
        raise BuildError(
            f"fxweld cannot keep its CPU kernels in the cache ({error}): "
            "name a writable folder in TORCHINDUCTOR_CACHE_DIR."
        ) from error
    return library


def _is_intact(library: Path) -> bool:
    """A library ends with its checksum, since loading a truncated one kills the process."""
    if not library.exists():
        return False
    content, size = library.read_bytes(), hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


def _compile(flags: list[str], part: str, library: Path) -> None:
    compiler, prefix = _compiler(), f"{library.stem}-"
    flags = [*flags, f"-I{SOURCES}"]
    log.info("building the kernels into %s", library)
    for abandoned in library.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # It is built in a temporary folder and renamed, so that no process sees half a library.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as work:
        sources = (each for each in SOURCES.rglob("*.cpp") if part_of(each.name) == part)
        objects = {str(source): f"{work}/{source.stem}.o" for source in sources}
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(_run, ([*compiler, *flags, "-c", s, "-o", o] for s, o in objects.items()))
            )
        torch_libraries = [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
        built = Path(work, "built.so")
        _run([*compiler, "-shared", *objects.values(), *torch_libraries, "-o", str(built)])
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())
        built.replace(library)


_lock = threading.RLock()
# A fork waits for a build: the child would have the lock, but not the thread that holds it.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


_loaded: set[str] = set()


def _libraries(parts: Iterable[str]) -> dict[str, Path]:
    """Builds, side by side, the core and those parts that are not yet loaded."""
    with _lock, ThreadPoolExecutor() as pool:
        missing = [part for part in dict.fromkeys((CORE, *parts)) if part not in _loaded]
        libraries = pool.map(functools.partial(build, instruction_set()), missing)
        return dict(zip(missing, libraries, strict=True))


def load(*parts: str) -> None:
    """Registers the core's kernels, and these parts', as the CPU implementations of their ops."""
    with _lock:
        for part, library in _libraries(parts).items():
            # Another part finds the core's functions among the process's global symbols.
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL if part == CORE else ctypes.RTLD_LOCAL)
            _loaded.add(part)


@contextlib.contextmanager
def loading(parts: Collection[str]) -> Iterator[None]:
    """Builds these parts, if there are any, while the caller does other work. Then loads them."""
    if not parts:
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(_libraries, parts)
        yield
    built.result()
    load(*parts)
