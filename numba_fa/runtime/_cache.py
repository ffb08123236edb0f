"""Cubins on disk, so that a kernel is compiled once per user and not once per process.

An entry starts with the SHA-256 of its content. Whatever goes wrong here costs only a recompile.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ..language.declarations import Config, Kernel
from ._tools import compiler_versions

_PACKAGE = Path(__file__).parent.parent
_SOURCES = ("config", "kernels", "language", "ptx", "runtime")
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("NUMBA_FA_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "numba_fa"


def entry_name(kernel: Kernel, config: Config, capability: tuple[int, int]) -> str:
    facts = _IMPORTED_SOURCES, compiler_versions(), kernel.__module__, kernel.__name__, config
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()
    return f"{digest[:40]}.sm_{capability[0]}{capability[1]}.cubin"


def read(name: str) -> bytes | None:
    try:
        entry = (cache_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # the latter where the user has no home folder
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(name: str, content: bytes) -> None:
    if _source_digest() != _IMPORTED_SOURCES:
        return  # edited since the import, so the cubin may be a mix of old and new
    with suppress(OSError, RuntimeError):
        write_atomically(cache_folder() / name, hashlib.sha256(content).digest() + content)


def write_atomically(path: Path, content: bytes) -> None:
    """Aside and then renamed, so that another process sees the whole file or none of it."""
    for folder in cache_folder(), path.parent:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as aside:
        partial = Path(aside, path.name)
        partial.write_bytes(content)
        partial.replace(path)


def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder in _SOURCES:
        for path in sorted((_PACKAGE / folder).rglob("*")):
            if path.suffix in (".py", ".cu") and not path.name.startswith("."):
                digest.update(path.relative_to(_PACKAGE).as_posix().encode() + b"\0")
                digest.update(path.read_bytes())
    return digest.hexdigest()


_IMPORTED_SOURCES = _source_digest()
