"""What is kept between processes, and what makes it stale."""

import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

import torch


@functools.cache
def source_digest() -> str:
    """A hash of our source, so that no graph is reused after a plan or a kernel changes."""
    digest, root = hashlib.sha256(), Path(__file__).parent
    for path in sorted(root.rglob("*")):
        is_tool = path.relative_to(root).parts[0] in ("bench", "cli", "proof")
        if path.suffix in (".py", ".h", ".cpp", ".json") and not is_tool:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def folder_for(card: str) -> Path:
    """Holds what was measured on this card. Unlike Inductor's folder, it outlasts a reboot."""
    import triton

    common = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fxweld")
    versions = repr((torch.__version__, triton.__version__, source_digest())).encode()
    name = f"{re.sub(r'[^A-Za-z0-9_]+', '-', card)}-{hashlib.sha256(versions).hexdigest()[:12]}"
    return Path(os.environ.get("FXWELD_CACHE_DIR") or common, name)


def write(path: Path, content: bytes) -> None:
    """The file is renamed into place, so that no process sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as partial:
        partial.write(content)
    os.replace(partial.name, path)
