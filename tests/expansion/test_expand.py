"""Expansion of loops, on programs built by hand and on whole kernels."""

import re
from collections import Counter

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, f64, i32, i64
from wave_dsl.expansion.expand import Expansion
from wave_dsl.ir.builder import Builder
from wave_dsl.ir.core import Program, Type
from wave_dsl.ir.layout import Digit, Layout, Owner
from wave_dsl.ir.verifier import verify
from wave_dsl.ops.elementwise import Broadcast, Elementwise, elementwise
from wave_dsl.ops.leaves import constant
from wave_dsl.ops.loop import GetResult, Reduction, add_loop, add_results

COUNTS = [1, 2, 3, 5]
ROWS = {"M": [Digit(Owner.COPY, 2)]}
COLUMNS = {"N": [Digit(Owner.COPY, 3), Digit(Owner.ELEMENT, 8)]}

# The layout and dtype of each iter_arg, then the number of its pieces and their width.
ITER_ARGS = [
    (ROWS, f32, 2, 1),
    (ROWS | COLUMNS, f32, 6, 8),
    (COLUMNS, i32, 3, 8),
    ({}, f64, 1, 1),
    (ROWS, f32, 2, 1),
]


def tiled_loop(count):
    """Iter_arg `i` starts as `i` and is squared on each iteration."""
    builder = Builder(())
    inits = [
        builder.add(Broadcast(Type.laid_out(Layout.of(digits), dtype), (builder.add(constant(i, dtype)),)))
        for i, (digits, dtype, _, _) in enumerate(ITER_ARGS[:count])
    ]
    bounds = [builder.add(constant(n, i64)) for n in (0, 10)]
    loop = add_loop(
        builder, bounds, 1, inits, lambda _, *xs: [builder.add(elementwise("mul", x, x)) for x in xs]
    )
    results = add_results(builder, loop)
    return Program("squares", builder.finish()), loop, results


def start_of(piece):
    return (piece.operands[0] if isinstance(piece, Broadcast) else piece).value


@pytest.mark.parametrize("count", COUNTS)
def test_one_loop_carries_every_piece_of_every_iter_arg(count, find):
    program = Expansion(tiled_loop(count)[0]).run()
    verify(program)
    (loop,) = find(program, Reduction)
    want = [(i, dtype, width) for i, (_, dtype, n, width) in enumerate(ITER_ARGS[:count]) for _ in range(n)]
    assert [(start_of(init), init.dtype, init.type.layout.width) for init in loop.init_args] == want
    assert [value.operands for value in loop.body.yields] == [(x, x) for x in loop.iter_args]


@pytest.mark.parametrize("count", COUNTS)
def test_each_piece_of_a_result_comes_from_an_iter_arg_of_its_own(count):
    program, loop, results = tiled_loop(count)
    expansion = Expansion(program)
    expansion.run()
    expanded, table = expansion.regions[loop]
    assert sorted(table.values()) == list(range(len(expanded.init_args)))
    for res_idx, result in enumerate(results):
        for piece in result.type.layout.pieces():
            taken = expansion.pieces[result, piece]
            assert isinstance(taken, GetResult) and taken.res_idx == table[res_idx, piece]
            assert start_of(expanded.init_args[taken.res_idx]) == res_idx
            assert expanded.iter_args[taken.res_idx] is expansion.pieces[loop.iter_args[res_idx], piece]


@pytest.mark.parametrize("count", COUNTS)
def test_each_init_arg_and_each_op_of_the_body_is_expanded_once(count, monkeypatch):
    program, loop, _ = tiled_loop(count)
    expansions, expand_piece = Counter(), Expansion.piece

    def counted(self, op, at):
        expansions[op] += 1
        return expand_piece(self, op, at)

    monkeypatch.setattr(Expansion, "piece", counted)
    Expansion(program).run()
    pieces = [n for _, _, n, _ in ITER_ARGS[:count]]
    assert [expansions[init] for init in loop.init_args] == pieces
    assert [expansions[value] for value in loop.body.yields] == pieces


def test_a_value_that_lacks_a_dimension_is_shared_along_it(find):
    builder = Builder(())
    one = builder.add(constant(1, f32))
    inits = [
        builder.add(Broadcast(Type.laid_out(Layout.of(d), f32), (one,))) for d in (ROWS | COLUMNS, COLUMNS)
    ]

    def body(_, tile, columns):
        return builder.add(elementwise("add", tile, builder.add(elementwise("exp", columns)))), columns

    add_loop(builder, [builder.add(constant(n, i64)) for n in (0, 10)], 1, inits, body)
    ops = find(Expansion(Program("shared", builder.finish())).run(), Elementwise)
    assert Counter(op.function for op in ops) == {"exp": 3, "add": 6}
    assert [op.operands[1] for op in ops if op.function == "add"] == ops[:3] * 2


@pytest.mark.parametrize("count", COUNTS)
def test_values_carried_over_two_rows_become_twice_as_many_iter_args(count):
    m, n = wave.symbols("M N")
    tiles = [wave.WorkgroupConstraint(m, 2), wave.WaveConstraint(m, 2), wave.TilingConstraint(n, 128)]

    @wave.kernel([*tiles, wave.HardwareConstraint(vector_shapes={m: 1})])
    def peaks(x: Memory[m, n]):
        @wave.reduction(n, init_args=[Register[m, f32](0)] * count)
        def results(*carried):
            return [wave.max(wave.read(x) + i, value, dim=n) for i, value in enumerate(carried)]

        return tuple(results)

    mlir = peaks.compile(torch.empty(64, 1024)).mlir
    scalars = ", ".join(["f32"] * 2 * count)
    assert len(re.findall(rf":{2 * count} = scf\.for .*-> \({scalars}\)", mlir)) == 1
    assert "linalg." not in mlir
