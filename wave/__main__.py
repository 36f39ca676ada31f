"""`python -m wave_dsl`."""

from __future__ import annotations

import argparse
import sys

from .commands import cache, doctor


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m wave_dsl")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which targets work here, and how to get the others")
    of_cache = commands.add_parser("cache", help="show the disk cache, or clear its compiled modules")
    of_cache.add_argument("action", choices=["show", "clear"], nargs="?", default="show")
    options = parser.parse_args(arguments)
    if options.command == "doctor":
        return doctor.run()
    return cache.clear() if options.action == "clear" else cache.show()


if __name__ == "__main__":
    sys.exit(main())
