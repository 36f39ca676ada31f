"""What stops a simulated kernel."""

from __future__ import annotations

from ..errors import Location, WaveError


class Fault(Exception):
    """A cause and a way out, raised by code that does not know which line it works for."""

    def at(self, location: Location | None) -> WaveError:
        cause, way_out = self.args
        return WaveError(cause, way_out, location)


def unknown(what: str) -> Fault:
    return Fault(
        f"the simulator does not know {what}", "Run this kernel on a real GPU, and please report the gap."
    )
