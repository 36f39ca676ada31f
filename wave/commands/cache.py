"""Shows and clears the disk cache."""

from __future__ import annotations

import sys
from contextlib import suppress

from ..toolchain.cache import MOST_BYTES, cache_folder, stored_modules
from ..tuning.records import stored_records


def show() -> int:
    modules, size = stored_modules(), 0
    for path in modules:
        with suppress(OSError):  # another process may evict it
            size += path.stat().st_size
    print(f"folder            {cache_folder()}")
    print(f"compiled modules  {len(modules):,}, in {size / 2**20:.1f} of {MOST_BYTES >> 20} MiB")
    print(f"tuning records    {len(stored_records()):,}")
    return 0


def clear() -> int:
    """Tuning records stay: they took a search to make."""
    try:
        for path in stored_modules():
            path.unlink(missing_ok=True)
    except OSError as error:
        print(f"cannot remove {error.filename}: {error.strerror}", file=sys.stderr)
        return 1
    return show()
