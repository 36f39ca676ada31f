"""Keeps the compiler's products on disk. Whatever goes wrong here, the product is simply made again."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 512 << 20  # tens of thousands of modules
_SWEEPS = 128
"""Evictions for each `MOST_BYTES` written, on average. Listing a full folder takes as long as a compile."""
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if given := os.environ.get("WAVE_CACHE_DIR"):
        return Path(os.path.expanduser(given))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "wave-dsl")


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """`key` must hold all that the product depends on."""
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    path = cache_folder() / "modules" / f"{name}.wave-module"
    with suppress(OSError):
        entry = path.read_bytes()
        digest, product = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if digest == _digest(name, product):
            with suppress(OSError):
                path.touch()
            return product
    product = make()
    with suppress(OSError):
        write_whole(path, _digest(name, product) + product)
        if int(name, 16) % (MOST_BYTES // _SWEEPS) < len(product):
            _evict()
    return product


def stored_modules() -> list[Path]:
    """The cache's files, with the unfinished ones of killed processes, but no other program's."""
    return [*cache_folder().glob("modules/*.wave-module*")]


def write_whole(path: Path, data: bytes) -> None:
    """Other processes see the old file or the new one, never a part."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(path.suffix + ".part", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def as_file_name(name: str) -> str:
    return re.sub(r"[^\w.]+", "_", name, flags=re.ASCII)[-60:]


def _digest(name: str, product: bytes) -> bytes:
    return hashlib.sha256(name.encode() + product).digest()


def _evict() -> None:
    """Removes the least recently used modules, until the rest fit."""
    entries = []
    for path in stored_modules():
        with suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    excess = sum(status.st_size for status, _ in entries) - MOST_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= status.st_size
