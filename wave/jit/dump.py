"""`WAVE_DUMP`: every stage of each version that is made, as files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import WaveError
from ..targets.target import Target
from ..toolchain.cache import as_file_name
from ..toolchain.listing import tagged_assembly


def dump_folder() -> Path | None:
    return Path(given).expanduser() if (given := os.environ.get("WAVE_DUMP")) else None


def dump(
    root: Path, kernel: str, target: Target, stages: Mapping[str, str], modules: Mapping[str, str]
) -> None:
    """`modules` has each launch's MLIR, by the prefix of that launch's files."""

    def files() -> Iterator[tuple[str, str]]:
        """IREE comes last, so that the rest is there if it fails."""
        yield from ((f"{name}.txt", text + "\n") for name, text in stages.items())
        yield from ((f"{launch}module.mlir", mlir) for launch, mlir in modules.items())
        for launch, mlir in modules.items():
            yield f"{launch}assembly.s", tagged_assembly(mlir, target)

    digest = hashlib.sha256("".join(modules.values()).encode()).hexdigest()
    folder = root / "-".join([as_file_name(kernel), as_file_name(target.name), digest[:8]])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, (name, text) in enumerate(files()):
            (folder / f"{number:02}-{as_file_name(name)}").write_text(text, "utf-8", "replace")
    except OSError as error:
        raise WaveError(
            f"WAVE_DUMP names {root}, which cannot be written: {error.strerror}",
            "Name another folder, or unset it.",
        ) from None
