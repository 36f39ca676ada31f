"""Tuning records: one JSON file for each kernel, class of arguments and device.

A record only proposes a schedule, which is checked and timed before use. So one that is damaged, or was
made for other code, costs a search and nothing worse.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..ir.limits import LARGEST_TILE
from ..toolchain.cache import as_file_name, cache_folder, write_whole
from .search import Outcome

FORMAT = 1

# The file's words, and the tables of Requests that they stand for.
_TABLES = {
    "workgroup tile": "workgroups",
    "wave tile": "waves",
    "step": "steps",
    "vector shape": "vector_shapes",
    "pipeline stages": "stages",
}


class Record(NamedTuple):
    outcome: Outcome
    seconds: float
    """The longest search that has been allowed."""


def path_of(subject: Mapping[str, Any]) -> Path:
    """`subject` says what was tuned, and has the kernel's name under "kernel"."""
    name = as_file_name(subject["kernel"])
    digest = hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()
    return cache_folder() / "tuning" / f"{name}-{digest[:16]}.json"


def stored_records() -> list[Path]:
    return [*cache_folder().glob("tuning/*.json")]


def load(subject: Mapping[str, Any]) -> Record | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        data = json.loads(path_of(subject).read_bytes())
        schedule = data["schedule"].items()
        choices = {(_TABLES[word], dim): tile for word, tiles in schedule for dim, tile in tiles.items()}
        if data["format"] == FORMAT and all(
            type(n) is int and 0 < n <= LARGEST_TILE for n in choices.values()
        ):
            outcome = Outcome(choices, float(data["speedup"]), bool(data["exhausted"]))
            return Record(outcome, float(data["seconds"]))
    return None


def save(subject: Mapping[str, Any], record: Record) -> None:
    (choices, speedup, exhausted), seconds = record
    tables = {
        word: {dim: n for (kind, dim), n in choices.items() if kind == table}
        for word, table in _TABLES.items()
    }
    data = {
        "format": FORMAT,
        **subject,
        "schedule": {word: tiles for word, tiles in tables.items() if tiles},
        "speedup": round(speedup, 3),
        "seconds": seconds,
        "exhausted": exhausted,
    }
    with suppress(OSError):
        write_whole(path_of(subject), json.dumps(data, indent=2).encode() + b"\n")
