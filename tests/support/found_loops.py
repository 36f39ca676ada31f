"""A formula with the loops that are found for it, as a program and as a kernel for the interpreter."""

from contextlib import suppress
from unittest import mock

import wave_dsl as wave
from wave_dsl.ir.verifier import verify
from wave_dsl.jit.options import Options
from wave_dsl.passes.canonicalize import canonicalize
from wave_dsl.passes.formulas import find_loops
from wave_dsl.passes.normalize import normalize
from wave_dsl.passes.specialize import specialize
from wave_dsl.tracing.replay import signature_of, tensor_parameter


def with_loops(kernel, *arguments):
    """All is in one launch. No back end runs, as that would take most of the time."""
    with (
        mock.patch("wave_dsl.jit.kernel.Version", side_effect=InterruptedError) as made,
        suppress(InterruptedError),
    ):
        kernel.with_options(target="cpu").compile(*arguments)
    (signature, buffers, _, returned, *_), shapes, lowering = made.call_args.args
    program = specialize(normalize(canonicalize(lowering.trace)), shapes)
    verify(program := find_loops(program, shapes, lowering.requests))
    parameters = [
        tensor_parameter(x, buffers[x]) if x in buffers else signature.parameters[x] for x in signature.names
    ]
    results = returned.buffers if returned.as_tuple else returned.buffers[0]
    again = wave.Kernel(signature_of(program, parameters, buffers, results, returned.rules), Options())
    return program, again.with_options(target="interpret")
