"""`autotune`. A race's outcome is decided here, not timed."""

import json
import pickle
import shutil
import weakref
from pathlib import Path

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read
from wave_dsl.backends.cpu.pipeline import CpuBackend
from wave_dsl.tuning import autotune, records, search
from wave_dsl.tuning.sandbox import Sandbox

M, N, BLOCK = wave.symbols("M N BLOCK")
SAMPLES = Path(__file__).with_name("records")


@wave.kernel(
    [
        wave.WaveConstraint(M, 1),
        wave.TilingConstraint(N, BLOCK),
        wave.HardwareConstraint(vector_shapes={M: 1}),
    ]
)
def accumulate(x: Memory[M, N], totals: Memory[M]):
    @wave.reduction(N, init_args=[read(totals)])
    def total(so_far):
        return wave.sum(read(x), so_far, dim=N)

    wave.write(total, totals)


def arguments(length=5000):
    return torch.randint(9, (20, length)).float(), torch.ones(40)[1::2]


def step_of(kernel, *args):
    return kernel.compile(*args)._jit.launches[0].stages["schedule"].steps["N"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "cache_folder", lambda: tmp_path)
    return tmp_path / "tuning"


@pytest.fixture
def best():
    """A step that halving reaches. The default follows this CPU's caches."""
    return step_of(accumulate, *arguments()) // 8


@pytest.fixture
def races(best, monkeypatch):
    """The nearer a step is to the best, the faster it is. Gives the steps that have raced as the newcomer."""
    plans, steps, newcomers, runner, make_version = {}, {}, [], autotune.Runner, autotune.Version.__init__

    def spying_version(version, *rest):
        make_version(version, *rest)
        plans[id(version.compilation)] = version.launches[0].stages["schedule"]

    def spying_runner(compilation, *rest):
        made = runner(compilation, *rest)
        steps[made] = plans[id(compilation)].steps["N"]
        return made

    def speedup(old, new):
        newcomers.append(steps[new.args[0]])
        times = [step / best + best / step for step in (steps[old.args[0]], steps[new.args[0]])]
        return times[0] / times[1]

    monkeypatch.setattr(autotune.Version, "__init__", spying_version)
    monkeypatch.setattr(autotune, "Runner", spying_runner)
    monkeypatch.setattr(search, "speedup", speedup)
    return newcomers


def test_an_open_tile_climbs_to_the_best_and_the_record_spares_the_next_search(best, races, folder, capsys):
    x, totals = arguments()
    tuned = accumulate.autotune(x, totals, seconds=1000)
    assert torch.equal(totals, torch.ones(20))
    assert step_of(tuned, *arguments(3000)) == step_of(pickle.loads(pickle.dumps(tuned)), x, totals) == best
    assert step_of(tuned, x.double(), totals.double()) == step_of(accumulate, x.double(), totals.double())
    assert step_of(accumulate, x, totals) != best
    assert "schedule(s), and kept one that is" in str(tuned.explain(x, totals))
    tuned(x, totals)
    assert torch.equal(totals, x.sum(1) + 1)
    (path,) = folder.iterdir()
    assert json.loads(path.read_text())["schedule"] == {"step": {"N": best}}
    races.clear()
    assert step_of(accumulate.autotune(x, totals, seconds=2000), x, totals) == best
    assert set(races) == {best}
    assert capsys.readouterr() == ("", "")


def test_fixed_tiles_stay_and_no_time_means_no_search(races):
    assert step_of(accumulate.with_options(subs={BLOCK: 64}).autotune(*arguments()), *arguments()) == 64
    assert step_of(accumulate.autotune(*arguments(), seconds=0), *arguments()) == step_of(
        accumulate, *arguments()
    )
    assert not races


def test_a_schedule_that_changes_the_result_is_never_timed(races):
    @wave.kernel(accumulate._jit.options.constraints)
    def sum_of_peaks(x: Memory[M, N], out: Memory[M]):
        @wave.reduction(N, init_args=[read(out)])
        def tiles(total):
            return total + wave.max(read(x), dim=N)

        return tiles

    sum_of_peaks.autotune(*arguments(8192), seconds=1000)
    assert not races


def test_a_timed_call_frees_its_result_as_a_real_one_does(monkeypatch):
    @wave.kernel
    def transpose(x: Memory[M, N]):
        return wave.permute(read(x), (N, M))

    kept = []

    def speedup(*calls):
        kept.extend(weakref.ref(call())() is not None for call in calls)
        return 1.0

    monkeypatch.setattr(search, "speedup", speedup)
    monkeypatch.setattr(search.Search, "_neighbours", lambda _: iter([{("waves", "N"): 16}]))
    transpose.autotune(torch.randn(100, 100), seconds=1000)
    assert kept == [False, False]


def test_real_timing_gives_a_right_kernel():
    x, totals = arguments()
    accumulate.autotune(x, totals, seconds=2)(x, totals)
    assert torch.equal(totals, x.sum(1) + 1)


def test_a_record_of_format_1_is_found_and_used(races, folder, monkeypatch):
    monkeypatch.setattr(CpuBackend, "device_name", lambda *_: "AMD EPYC, 2 thread(s)")
    monkeypatch.setattr(accumulate._jit.signature.function, "__module__", "model")
    shutil.copytree(SAMPLES, folder)
    assert step_of(accumulate.autotune(*arguments(), seconds=0), *arguments()) == 512


@pytest.mark.parametrize(
    "old,new",
    [("}", ""), ('"format": 1', '"format": 2'), ("512", "0"), ('"step"', '"stride"'), ("1.25", "null")],
)
def test_a_damaged_record_is_no_record(old, new, folder):
    (sample,) = SAMPLES.iterdir()
    folder.mkdir()
    for text, is_record in [(sample.read_text(), True), (sample.read_text().replace(old, new), False)]:
        records.path_of({"kernel": "k"}).write_text(text)
        assert (records.load({"kernel": "k"}) is not None) == is_record


def test_copies_share_memory_as_the_arguments_do():
    base = torch.arange(8.0)
    tensors = Sandbox({"even": base[::2], "odd": base[1::2], "other": base + 1}, ["even"]).tensors
    assert tensors["odd"].data_ptr() - tensors["even"].data_ptr() == 4
    assert tensors["even"].data_ptr() != base.data_ptr()


@pytest.mark.parametrize("target", ["interpret", "sim:sm_80"])
def test_what_cannot_be_timed_is_left_as_it_is(target, folder):
    assert not accumulate.with_options(target=target).autotune(*arguments())._jit.options.tuned
    assert not folder.exists()


@pytest.mark.parametrize("seconds", [-1, "30", float("inf")])
def test_seconds_must_be_a_time(seconds):
    with pytest.raises(wave.WaveError, match="cannot search for"):
        accumulate.autotune(*arguments(), seconds=seconds)
