"""Which dimensions of a call are compiled for any size of their class."""

from __future__ import annotations

from functools import cached_property

from ..analysis.workload import Workload
from ..errors import WaveError
from ..ir.layout import Dim
from ..runtime.geometry import Groups
from ..schedule.constraints import Requests
from ..tracing.signature import Signature
from ..tracing.size_rules import all_sizes, fixed_sizes, varying_dims
from ..tracing.symbols import with_leading
from .arguments import CheckedCall
from .options import Options
from .traces import Trace

_WIDEST_SPECIALISED = 256  # the widest heads of attention in common use


class DynamicDims:
    def __init__(
        self, options: Options, signature: Signature, trace: Trace, call: CheckedCall, requests: Requests
    ) -> None:
        self._options, self._trace, self._call, self._requests = options, trace, call, requests
        self._sizes = all_sizes(trace.returned.rules, call.sizes, call.scalars)
        self._asked = {*with_leading(options.dynamic, call.leading)}
        self._static = {*with_leading(options.static or (), call.leading)}
        for option, named in ("dynamic", self._asked), ("static", self._static):
            if unknown := named - self._sizes.keys() - set(signature.optional_dims):
                raise WaveError(
                    f"{option} names {min(unknown)}, which is no dimension of the kernel",
                    f"Name some of {', '.join(self._sizes)}.",
                )

    def named(self) -> set[Dim]:
        """Those of which the user has said something, and which may so not be joined with others."""
        return self._requests.dims | self._static | self.promised(())

    def promised(self, joined: Groups) -> set[Dim]:
        """Those that `dynamic` names or a scalar argument sizes, and those that are made of them."""
        return self._following(self._asked, joined)

    def at_first(self, joined: Groups) -> set[Dim]:
        return self.promised(joined) - self._requests.sizes_used

    def of_any_size(self, joined: Groups) -> set[Dim]:
        pinned = self._static | fixed_sizes(self._trace.returned.rules).keys()
        varying = self._asked | self._call.sizes.keys() - pinned
        return self._following(varying, joined) - self._requests.sizes_used

    def _following(self, given: set[Dim], joined: Groups) -> set[Dim]:
        rules = self._trace.returned.rules
        varying = varying_dims(rules, self._call.sizes, given) - self._held - self._static | self._asked
        dynamic = varying - self._options.subs.keys() - fixed_sizes(rules).keys()
        return dynamic.union(*(group for group in joined if dynamic.intersection(group)))

    @cached_property
    def _held(self) -> set[Dim]:
        """A narrow dimension that loops take whole, such as a head width, is worth a version each."""
        widths = Workload(self._trace.program, self._sizes).widths()
        return {dim for dim in widths if self._sizes[dim] <= _WIDEST_SPECIALISED}
