"""The verifier runs on all that the tests compile, so it must be able to fail."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import f32, i64
from wave_dsl.backends.cpu import pipeline
from wave_dsl.ir.core import NO_VALUE, Argument, Block, Buffer, Op, Program, Type
from wave_dsl.ir.verifier import verify
from wave_dsl.ops.elementwise import broadcast, cast, elementwise
from wave_dsl.ops.leaves import constant, index
from wave_dsl.ops.loop import POSITION, GetResult, Reduction, get_result
from wave_dsl.ops.memory import write

ZERO, ONE, COLUMNS = constant(0, i64), constant(1, f32), index("N")
CARRIED = Argument(ONE.type, ())
NEGATED = elementwise("neg", CARRIED)


class Secretive(Op):
    buffer: Buffer


def loop(ops=(NEGATED,), yields=(NEGATED,)):
    return Reduction(NO_VALUE, (ZERO, ZERO, ONE), Block(ops, (Argument(POSITION, ()), CARRIED), yields, "N"))


LOOP = loop()
GOOD = (ZERO, ONE, COLUMNS, LOOP, get_result(LOOP, 0))

FAULTS = {
    "defined twice": (ONE, "appears twice"),
    "undefined operand": (cast(constant(2, f32), i64), "cannot see"),
    "used after its loop": (cast(NEGATED, i64), "cannot see"),
    "whole dimension in its loop": (loop((NEGATED, cast(COLUMNS, f32))), "cannot see"),
    "undefined yield": (loop(ops=()), "yields a value"),
    "repeated dimension": (broadcast(ONE, "MM"), "repeats a dimension"),
    "undeclared buffer": (Secretive(NO_VALUE, (), Buffer("x", (), f32)), "hides a buffer"),
    "mixed dtypes": (elementwise("add", ZERO, ONE), "mixes dtypes"),
    "lost dimension": (broadcast(COLUMNS, "M"), None),
    "yield of another type": (loop(yields=(ZERO,)), None),
    "result of another type": (GetResult(Type((), i64), (LOOP,), 0), None),
    "result of no loop": (GetResult(ONE.type, (ONE,), 0), None),
    "mask that is not i1": (write(ONE, ZERO, Buffer("out", (), f32)), None),
}


@pytest.mark.parametrize("name", FAULTS)
def test_one_faulty_op_fails_a_good_program(name):
    fault, message = FAULTS[name]
    verify(Program("good", Block(GOOD)))
    with pytest.raises(AssertionError, match=message):
        verify(Program("bad", Block((*GOOD, fault))))


def test_a_faulty_pass_fails_any_test_that_compiles(monkeypatch):
    def repeat_an_op(program):
        return Program(program.name, Block((program.body.ops[0], *program.body.ops)))

    @wave.kernel
    def echo(x: f32):
        return x

    monkeypatch.setattr(pipeline, "sink_loads", repeat_an_op)
    with pytest.raises(AssertionError, match="in stage `sink` of kernel `echo`"):
        echo.compile(torch.tensor(1.0))
