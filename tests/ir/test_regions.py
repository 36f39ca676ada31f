"""A new op with a body needs a class and a spelling in MLIR, and no change to any pass."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, pipeline, read
from wave_dsl.codegen.emit import Emitter
from wave_dsl.codegen.mlir import Value
from wave_dsl.ir.core import NO_VALUE, RegionOp
from wave_dsl.ir.operands import Operand
from wave_dsl.ops.loop import Reduction
from wave_dsl.passes.base import Pass
from wave_dsl.passes.canonicalize import canonicalize

M, N = wave.symbols("M N")


class When(RegionOp):
    condition = Operand()


def spell(emitter, op):
    out, inits = emitter.out, [emitter.values[x] for x in op.init_args]
    name, types = out.name(), ", ".join(x.type for x in inits)
    emitter.results[op] = [Value(f"{name}#{i}", x.dtype, x.width) for i, x in enumerate(inits)]
    emitter.values.update(zip(op.iter_args, inits))
    with out.region(f"{name}:{len(inits)} = scf.if {emitter.values[op.condition]} -> ({types}) {{"):
        emitter.block(op.body)
        out.line(f"scf.yield {', '.join(emitter.values[x].name for x in op.body.yields)} : {types}")
    with out.region("} else {"):
        out.line(f"scf.yield {', '.join(x.name for x in inits)} : {types}")
    out.line("}")


class LoopsToWhen(Pass):
    """The language has no `When`, so the kernel writes one as a loop that runs once or never."""

    def rewrite(self, op):
        if not isinstance(op, Reduction):
            return self.copy(op)
        new, zero = self.on_new_operands(op), self.constant(0)
        types = [x.type for x in new.init_args]
        body = self.builder.block(types, lambda *iter_args: self.copy_block(op.body, zero, *iter_args))
        return self.add(When(NO_VALUE, (self.apply("lt", zero, new.stop), *new.init_args), body))


@pytest.fixture(autouse=True)
def _with_when(monkeypatch):
    value = Emitter.value
    monkeypatch.setattr(pipeline, "canonicalize", lambda program: canonicalize(LoopsToWhen(program).run()))
    monkeypatch.setattr(
        Emitter,
        "value",
        lambda self, op, xs: spell(self, op) if isinstance(op, When) else value(self, op, xs),
    )


def maybe_center(x: Memory[M, N], seen: Memory[M], runs: int):
    rows = read(x)
    sums = wave.sum(rows, dim=N)

    @wave.reduction(wave.dim("ONCE", 1), [rows, sums, sums * 2, sums * 3], step=1, stop=runs)
    def changed(rows, sums, unchanged, unused):
        wave.write(sums, seen)
        peaks = wave.max(rows, dim=N)
        return rows - peaks, peaks + unchanged, unchanged, unused + 1

    return changed[0], changed[1], changed[2]


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_it_goes_through_every_pass_and_runs(target, stages, find):
    kernel, x = wave.kernel(target=target)(maybe_center), torch.randint(-9, 10, (5, 300)).float()
    sums, peaks, seen = x.sum(1), x.amax(1), torch.zeros(5)
    programs = stages(kernel, x, seen, 0)
    (when,) = find(programs["canonicalize"], When)
    assert len(when.iter_args) == 2 and find(programs["sink"], When)
    torch.testing.assert_close(
        (*kernel(x, seen, 0), seen), (x, sums, 2 * sums, torch.zeros(5)), rtol=0, atol=0
    )
    want = x - peaks[:, None], peaks + 2 * sums, 2 * sums, sums
    torch.testing.assert_close((*kernel(x, seen, 1), seen), want, rtol=0, atol=0)
