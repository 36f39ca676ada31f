"""Folding, sharing, hoisting and dead code, seen on the IR of small kernels."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read
from wave_dsl.ir.printer import show
from wave_dsl.ops.elementwise import Elementwise
from wave_dsl.ops.loop import GetResult, Reduction
from wave_dsl.ops.memory import Read, Write
from wave_dsl.passes.canonicalize import canonicalize

M, N = wave.symbols("M N")
COUNTS = [1, 2, 3, 5]


@pytest.fixture
def canonical(stages):
    """The canonical form of `body(x, y)`, for an `x` over [M, N] and a `y` over [M]."""

    def of(body):
        @wave.kernel
        def kernel(x: Memory[M, N], y: Memory[M]):
            return body(x, y)

        program = stages(kernel, torch.empty(4, 300), torch.empty(4))["canonicalize"]
        assert show(canonicalize(program)) == show(program), "a second run finds more to do"
        return program

    return of


def functions(ops):
    return [op.function for op in ops if isinstance(op, Elementwise)]


def seeds(y, count):
    return [read(y) + i for i in range(count)]


def seed_number(op):
    assert op.function == "add" and isinstance(op.operands[0], Read)
    return op.operands[1].value


@pytest.mark.parametrize("count", COUNTS)
def test_a_chain_of_results_passed_through_loops_folds_to_its_start(count, canonical, find):
    def body(x, y):
        values = seeds(y, count)
        for _ in range(3):
            values = wave.reduction(N, values)(lambda *carried: carried)
        return tuple(values)

    program = canonical(body)
    assert not find(program, Reduction | GetResult)
    assert [seed_number(write.operands[0]) for write in find(program, Write)] == list(range(count))


@pytest.mark.parametrize("count", COUNTS)
def test_a_chain_folds_to_the_last_loop_that_changed_the_iter_arg(count, canonical, find):
    def body(x, y):
        values = seeds(y, count)
        for changed in range(count):
            values = wave.reduction(N, values, step=1)(
                lambda *carried, changed=changed: [
                    c * 2 if i == changed else c for i, c in enumerate(carried)
                ]
            )
        return tuple(values)

    program = canonical(body)
    loops, results = find(program, Reduction), [write.operands[0] for write in find(program, Write)]
    assert [(op.operands[0], op.res_idx) for op in results] == [(loop, 0) for loop in loops]
    assert [[*map(seed_number, loop.init_args)] for loop in loops] == [[i] for i in range(count)]


def test_a_value_passed_through_nested_loops_folds(canonical, find):
    def body(x, y):
        return wave.reduction(N, [N])(lambda outer: wave.reduction(M, [outer])(lambda inner: inner))

    assert not find(canonical(body), Reduction)


@pytest.mark.parametrize("count", COUNTS)
def test_unused_iter_args_are_removed_and_the_rest_renumbered(count, canonical, find):
    def body(x, y):
        return wave.reduction(N, seeds(y, count), step=1)(lambda *carried: [wave.exp(c) for c in carried])[
            ::-2
        ]

    program, used = canonical(body), list(range(count))[::-2]
    (loop,) = find(program, Reduction)
    assert len(loop.init_args) == len(loop.body.ops) == len(used)
    results = [write.operands[0] for write in find(program, Write)]
    assert [seed_number(loop.init_args[result.res_idx]) for result in results] == used


@pytest.mark.parametrize("count", COUNTS[1:])
def test_iter_args_that_feed_a_used_one_are_kept(count, canonical, find):
    def body(x, y):
        return wave.reduction(N, seeds(y, count), step=1)(lambda first, *rest: (*rest, first))[0]

    (loop,) = find(canonical(body), Reduction)
    assert [*map(seed_number, loop.init_args)] == list(range(count))


def test_a_loop_that_writes_stays_and_one_that_does_nothing_goes(canonical, find):
    def body(x, y):
        @wave.reduction(N, seeds(y, 2), step=1)
        def _(unused, written):
            wave.write(written, x)
            return wave.sin(unused), wave.cos(written)

        wave.reduction(N, seeds(y, 1))(lambda total: wave.sum(wave.tanh(read(x)), total, dim=N))

    program = canonical(body)
    (loop,) = find(program, Reduction)
    assert [*map(seed_number, loop.init_args)] == [1]
    assert functions(program.body.walk()) == ["add", "cos"]


def test_equal_computations_and_results_are_shared(canonical, find):
    def body(x, y):
        results = wave.reduction(N, seeds(y, 2), step=1)(lambda a, b: (b, a))
        return wave.exp(read(x) - results[1]), wave.exp(read(x) - results[-1])

    first, second = find(canonical(body), Write)
    assert first.operands[0] is second.operands[0]


def test_the_two_zeros_are_not_shared(canonical, find):
    first, second = find(canonical(lambda x, y: (read(x) * 0.0, read(x) * -0.0)), Write)
    assert first.operands[0] is not second.operands[0]


def test_reads_are_not_shared_across_a_write(canonical, find):
    def body(x, y):
        wave.write(wave.exp(read(x)), x)
        return wave.exp(read(x))

    program = canonical(body)
    assert [type(op) for op in find(program, Read | Write | Elementwise)] == [Read, Elementwise, Write] * 2


def test_what_is_the_same_on_every_iteration_is_hoisted(canonical, find):
    def body(x, y):
        return wave.reduction(N, [read(y)])(
            lambda c: c + wave.sum(wave.sin(read(x)), dim=N) * wave.exp(read(y))
        )

    program = canonical(body)
    (loop,) = find(program, Reduction)
    assert functions(program.body.ops) == ["exp"]
    assert functions(loop.body.ops) == ["sin", "mul", "add"]
    assert [op.buffer.name for op in find(loop, Read)] == ["x"]


def test_a_read_of_what_the_loop_writes_is_not_hoisted(canonical, find):
    def body(x, y):
        wave.reduction(N, step=1)(lambda: wave.write(wave.exp(read(y)), y))

    (loop,) = find(canonical(body), Reduction)
    assert [type(op) for op in loop.body.ops] == [Read, Elementwise, Write]


@pytest.mark.parametrize(
    "expression,left",
    [
        (lambda x: x**3, ["mul", "mul"]),
        (lambda x: x**-0.5, ["rsqrt"]),
        (lambda x: x**4.5, ["pow"]),
        (lambda x: wave.where(False, wave.exp(x), -x), ["neg"]),
        (lambda x: wave.floor(x.to(wave.i32) * 1 + 0), []),
        (lambda x: x + 0, ["add"]),  # -0.0 + 0 is not -0.0
    ],
    ids=["cube", "root", "power", "where", "integer identities", "float identity"],
)
def test_single_ops_fold(expression, left, canonical):
    assert functions(canonical(lambda x, y: expression(read(x))).body.ops) == left
