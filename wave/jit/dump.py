"""`WAVE_DUMP`: every stage of each version that is made, as files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import WaveError
from ..targets.target import Target
from ..toolchain.cache import as_file_name
from ..toolchain.listing import tagged_assembly


def dump_folder() -> Path | None:
    return Path(given).expanduser() if (given := os.environ.get("WAVE_DUMP")) else None


def dump(root: Path, kernel: str, target: Target, stages: Mapping[str, str], modules: Sequence[str]) -> None:
    def files() -> Iterator[tuple[str, str]]:
        """IREE comes last, so that the rest is there if it fails."""
        yield from ((f"{name}.txt", text + "\n") for name, text in stages.items())
        launches = [*(f"launch {i}: " for i in range(1, len(modules))), ""]
        yield from ((f"{launch}module.mlir", mlir) for launch, mlir in zip(launches, modules))
        for launch, mlir in zip(launches, modules):
            yield f"{launch}assembly.s", tagged_assembly(mlir, target)

    digest = hashlib.sha256("".join(modules).encode()).hexdigest()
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
