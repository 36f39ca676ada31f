"""A seeded slice of `make fuzz`, and proof that it would notice a miscompile."""

from functools import partial
from types import SimpleNamespace

import pytest
import run
from fuzzer import programs
from fuzzer.generation import small_scripts

import wave_dsl as wave
from wave_dsl.backends.gpu import pipeline
from wave_dsl.backends.gpu.ops import Barrier
from wave_dsl.ops.loop import GetResult
from wave_dsl.passes.base import Pass
from wave_dsl.targets.names import find_target
from wave_dsl.tiling import contraction
from wave_dsl.tiling.tile import Tiler

SLICE = [*["cpu"] * 6, "vulkan", "sim:gfx942", "sim:sm_80"]
scripts = partial(small_scripts, programs)


@pytest.mark.parametrize("number,target", [*enumerate(SLICE)])
def test_a_generated_program_agrees_with_the_interpreter(number, target, case):
    try:
        find_target(target)
    except wave.WaveError as error:
        pytest.skip(error.args[0])
    assert case(scripts(2)[number]).check(target, 2 if target == "cpu" else 1)


def swap_results(monkeypatch, planted):
    real = Tiler.__init__

    class Swap(Pass):
        def rewrite(self, op):
            if isinstance(op, GetResult):
                alike = [i for i, x in enumerate(op.source.init_args) if x.type == op.type]
                planted.append(len(alike) > 1)
                op = op.replace(res_idx=alike[alike.index(op.res_idx) - 1])
            return super().rewrite(op)

    monkeypatch.setattr(
        Tiler, "__init__", lambda tiler, program, *rest: real(tiler, Swap(program).run(), *rest)
    )


def drop_edge_masks(monkeypatch, planted):
    real = contraction.without_padding

    def without_padding(builder, x, *rest):
        planted.append(real(builder, x, *rest) is not x)
        return x

    monkeypatch.setattr(contraction, "without_padding", without_padding)


def drop_a_barrier(monkeypatch, planted):
    real = pipeline.place_barriers

    class DropLast(Pass):
        def rewrite(self, op):
            return op if op in self.dropped else super().rewrite(op)

    def place_barriers(*arguments):
        rewriter = DropLast(real(*arguments))
        rewriter.dropped = [op for op in rewriter.program.body.walk() if isinstance(op, Barrier)][-1:]
        planted.append(bool(rewriter.dropped))
        return rewriter.run()

    monkeypatch.setattr(pipeline, "place_barriers", place_barriers)


@pytest.mark.parametrize(
    "plant,needs,target,symptom",
    [
        (swap_results, "wave.reduction", "cpu", "not (close|equal)"),
        (drop_edge_masks, "dim=", "cpu", "not (close|equal)"),
        (drop_a_barrier, "dim=", "sim:sm_80", "barrier"),
    ],
)
def test_a_planted_miscompile_is_found(plant, needs, target, symptom, case, monkeypatch):
    planted = []
    with monkeypatch.context() as patched, pytest.raises((AssertionError, wave.WaveError), match=symptom):
        plant(patched, planted)
        # The shortest come first, since a long one may take a minute on a simulated chip.
        for script in sorted((x for seed in range(2, 10) for x in scripts(seed) if needs in x), key=len):
            planted.clear()
            case(script).check(target, 1, is_worth_running=lambda: any(planted))
    assert case(script).check(target, 1)


def test_a_failure_is_shrunk_to_a_small_script(tmp_path, monkeypatch, capsys):
    failed = []

    def fails_on_products(worker, path, target, schedules):
        if "wave.mma" in path.read_text():
            failed.append(path.read_text())
            raise run.Fault("a wrong product")
        return 1

    monkeypatch.setattr(run.Worker, "check", fails_on_products)
    monkeypatch.setattr("hypothesis.internal.conjecture.engine.MAX_SHRINKS", 20)
    options = SimpleNamespace(
        oracle="interpreter", minutes=60, programs=100, schedules=1, shrink=True, folder=tmp_path, keep=False
    )
    run.Campaign(options).batch("cpu", 2)
    (path,) = tmp_path.iterdir()
    assert str(path) in capsys.readouterr().out
    assert "wave.mma" in path.read_text() and len(path.read_text()) < len(failed[0])
