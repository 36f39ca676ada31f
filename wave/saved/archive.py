"""The container: a zip file of a JSON manifest and the files that it names."""

from __future__ import annotations

import io
import json
import lzma
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import WaveError

FORMAT = 3
_MANIFEST = "kernel.json"
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError),
    *(ValueError, LookupError, TypeError, AttributeError),
)


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise WaveError(f"{path!r} is not the path of a file", "Pass a string or a pathlib.Path.")
    return Path(path)


def write_archive(path: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """The same kernel gives the same bytes, and a reader sees the old file or the new one, never a part."""
    members = {_MANIFEST: json.dumps({"format": FORMAT, **manifest}, indent=1).encode(), **files}
    unfinished = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        try:
            with zipfile.ZipFile(unfinished, "x") as archive:
                for name, data in members.items():
                    member = zipfile.ZipInfo(name)
                    member.external_attr = 0o644 << 16
                    archive.writestr(member, data, zipfile.ZIP_DEFLATED)
            os.replace(unfinished, path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise WaveError(
            f"cannot write {path}: {error.strerror}", "Choose a folder that you can write."
        ) from None


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Each file's checksum is verified."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise WaveError(f"cannot read {path}: {error.strerror}", "Pass the file that .save wrote.") from None
    with refusing_damage(path), zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(files[_MANIFEST])
        if manifest["format"] > FORMAT:
            raise WaveError(
                f"{path} is in format {manifest['format']}, and this release of Wave reads up to {FORMAT}",
                "Upgrade wave-dsl.",
            )
    return manifest, files


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise WaveError(
            f"{path} is damaged, or is not a saved kernel ({type(error).__name__}: {error})",
            "Copy it again, or compile the kernel and save it anew.",
        ) from None
