"""Compiled kernels in the user's cache folder. Each file is a checksum followed by the binary."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "ODEADJOINT_CACHE_DIR"


def folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get(FOLDER_VARIABLE) or user_cache_path("odeadjoint", appauthor=False))


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """The result of `build`, which `description` must determine. A folder that cannot be used is done without."""
    key = hashlib.sha256(description.encode()).digest()
    path = folder() / f"{key.hex()}.kernel"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[: len(key)] == _checksum(key, binary := stored[len(key) :]):
            return binary
    binary = build()
    with suppress(OSError):
        _write_atomically(path, _checksum(key, binary) + binary)
    return binary


def _checksum(key: bytes, binary: bytes) -> bytes:
    return hashlib.sha256(key + binary).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        (draft := Path(staging) / path.name).write_bytes(content)
        draft.replace(path)
