"""`CompiledKernel.save` and `wave.load`."""

import enum
import json
import os
import platform
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.saved.archive import FORMAT
from wave_dsl.toolchain import compiler

M, N = wave.symbols("M N")
SAMPLES = Path(__file__).with_name("samples")
X, BIAS = torch.randn(40, 24), torch.randn(24)


@wave.kernel(dynamic=[M])
def shifted_max(
    x: Memory[M, N], bias: Memory[N], gain: float = 1.0, power: wave.constexpr = 1, then: wave.constexpr = abs
):
    return then(wave.max(wave.read(x) ** power + wave.read(bias), dim=N) * gain)


def expected(x, gain=1.0):
    return ((x + BIAS).amax(1) * gain).abs()


@pytest.fixture
def path(tmp_path):
    shifted_max.compile(X, BIAS).save(tmp_path / "kernel.wave")
    return tmp_path / "kernel.wave"


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files["kernel.json"])
    change(manifest, files)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (files | {"kernel.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_loaded_kernel_takes_any_dynamic_size_and_never_compiles(target, tmp_path, monkeypatch):
    try:
        compiled = shifted_max.with_options(target=target).compile(X, BIAS)
    except wave.WaveError as error:
        pytest.skip(error.args[0])
    compiled.save(tmp_path / "kernel")
    mlir = compiled.mlir
    del compiled
    monkeypatch.setattr(compiler, "_package", None)
    monkeypatch.setattr(compiler, "_key", None)
    loaded = wave.load(tmp_path / "kernel")
    for rows in (1, 2, 40, 1000):
        x = torch.randn(rows, 24)
        assert_close(loaded(x.numpy(), gain=-3, bias=BIAS), expected(x, 3))
    assert loaded.mlir == mlir


def test_the_file_holds_json_mlir_and_the_binary(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["kernel.json", "0.mlir", "0.vmfb"]
        manifest = json.loads(archive.read("kernel.json"))
    assert (manifest["format"], manifest["iree"][:5]) == (FORMAT, "3.14.")
    wave.load(path).save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()
    assert sorted(file.name for file in path.parent.iterdir()) == ["again", "kernel.wave"]


def test_it_runs_where_the_compiler_is_not_installed(path):
    packages = path.with_name("packages")
    (packages / "iree").mkdir(parents=True)
    installed = Path(sysconfig.get_path("purelib"))
    for entry in (*installed.iterdir(), *(installed / "iree").iterdir()):
        if entry.name != "iree" and "compiler" not in entry.name:
            (packages / entry.relative_to(installed)).symlink_to(entry)
    code = (
        f"import site; site.addsitedir({str(packages)!r})\n"
        "import importlib.util, torch, wave_dsl as wave\n"
        "assert importlib.util.find_spec('iree.compiler') is None\n"
        "print(wave.load('kernel.wave')(torch.ones(2, 24), torch.arange(24.0)).tolist())"
    )
    environment = os.environ | {"WAVE_CACHE_DIR": str(path.with_name("cache"))}
    result = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=path.parent, env=environment, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("[24.0, 24.0]\n", "")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples hold x86 code")
@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_the_sample_of_each_format_runs(format):
    sample = wave.load(SAMPLES / f"format-{format}.wave")
    x, counts, long = torch.randn(7, 6), torch.tensor(4.0), torch.arange(1 << 21).remainder(3).float()
    pooled, places, total = sample(x, counts, long, groups=3)
    assert_close(pooled, (x.view(7, 3, 2).sum(2) * 9).double(), rtol=1e-5, atol=1e-5)
    assert (places.tolist(), counts.item(), total.item()) == (x.argmax(1).tolist(), 5, long.sum().item())
    assert sample.mlir.count("// -----") == 1
    with pytest.raises(wave.WaveError, match="its factors G x C make 4 x 1"):
        sample(x, counts, long, groups=4)


@pytest.mark.parametrize(
    "arguments,message",
    [
        ((X[:, :20], BIAS[:20]), "N of size 24, not 20"),
        ((X[:0], BIAS), "M of size 1 to 65536, not 0"),
        ((X.T.contiguous().T, BIAS), "a stride other than 1 along M of `x`, not 1"),
        ((X, torch.randn(48)[::2]), "a stride of 1 along N of `bias`, not 2"),
        ((X.double(), BIAS), r"`x` as f32\[M, N\], not f64\[M, N\]"),
        ((X, BIAS, 1.0, 1.0), "power=1, not 1.0"),
        ((X, BIAS, 1.0, 1, abs), "too many positional arguments"),
        ((X, BIAS[:5]), "N has size 24 in `x` but 5 in `bias`"),
        ((X, BIAS, "1"), "`gain` is a scalar"),
        ((BIAS, BIAS), "of rank 2"),
    ],
)
def test_arguments_are_checked(path, arguments, message):
    with pytest.raises(wave.WaveError, match=message):
        wave.load(path)(*arguments)


def test_no_parameter_takes_the_place_of_a_constexpr_that_was_left_out(tmp_path):
    Sign = enum.IntEnum("Sign", {"PLUS": 1, "MINUS": -1})

    @wave.kernel
    def offset(then: wave.constexpr, x: Memory[N], sign: wave.constexpr, by: float = 10.0, times: int = 1):
        return then(wave.read(x)) + int(sign) * by * times

    offset.compile(abs, BIAS, Sign.MINUS).save(tmp_path / "offset")
    wave.load(tmp_path / "offset").save(tmp_path / "again")
    for loaded in map(wave.load, (tmp_path / "offset", tmp_path / "again")):
        assert_close(loaded(BIAS, by=2.0, times=3), BIAS.abs() - 6)
        with pytest.raises(wave.WaveError, match="too many positional arguments"):
            loaded(BIAS, Sign.MINUS)
        with pytest.raises(wave.WaveError, match="`x` must be a tensor"):
            loaded(abs)


def test_nor_does_one_in_a_file_that_does_not_show_where_that_was(tmp_path):
    Sign = enum.IntEnum("Sign", {"PLUS": 1, "MINUS": -1})

    @wave.kernel
    def offset(x: Memory[N], gain: float, sign: wave.constexpr, by: float = 10.0):
        return wave.read(x) * gain + int(sign) * by

    def as_of_an_earlier_release(manifest, files):
        del manifest["shows gaps"]
        manifest["parameters"][-1]["kind"] = "POSITIONAL_OR_KEYWORD"

    offset.compile(BIAS, 1.0, Sign.MINUS).save(tmp_path / "offset")
    rewrite(tmp_path / "offset", as_of_an_earlier_release)
    wave.load(tmp_path / "offset").save(tmp_path / "again")
    for loaded in map(wave.load, (tmp_path / "offset", tmp_path / "again")):
        assert_close(loaded(BIAS, 1.0, 2.0), BIAS - 2)
        assert_close(loaded(BIAS, numpy.float32(1), by=numpy.float32(2)), BIAS - 2)
        for sign in Sign.MINUS, numpy.int64(-1):
            with pytest.raises(wave.WaveError, match="may be meant for a constexpr"):
                loaded(BIAS, 1.0, sign)


def test_what_is_required_of_a_scalar_is_saved_with_each_part_of_its_expression_once(tmp_path):
    @wave.kernel
    def clamp(x: Memory[N], limit: int):
        for _ in range(40):
            limit = (limit + limit) // 2
        return wave.minimum(wave.read(x), limit)

    x = torch.tensor([5, 100], dtype=torch.int8)
    clamp.compile(x, 9).save(tmp_path / "clamp")
    loaded = wave.load(tmp_path / "clamp")
    assert loaded(x, 50).tolist() == [5, 50]
    with pytest.raises(wave.WaveError, match="300 does not fit in i8"):
        loaded(x, 300)


def test_a_loaded_kernel_is_an_op_with_no_backward(path):
    loaded = wave.load(path)
    assert_close(
        torch.compile(lambda x: loaded(x, BIAS), backend="aot_eager", fullgraph=True)(X), expected(X)
    )
    with pytest.raises(wave.WaveError, match="no backward for `x`"):
        loaded(X.clone().requires_grad_(), BIAS).sum().backward()


def test_damage_anywhere_is_refused_or_harmless(path):
    data, damaged, refused = path.read_bytes(), path.with_name("damaged"), 0
    places = [*range(200), *range(200, len(data), 37), *range(len(data) - 200, len(data))]
    for broken in (
        *(data[:place] for place in places[::10]),
        *(data[:place] + bytes([data[place] ^ 0x14]) + data[place + 1 :] for place in places),
    ):
        damaged.write_bytes(broken)
        try:
            wave.load(damaged).save(damaged)
        except wave.WaveError as error:
            refused += "is damaged, or is not a saved kernel" in str(error)
        else:
            assert damaged.read_bytes() == data
    assert refused > len(places) / 2


@pytest.mark.parametrize(
    "change,message",
    [
        (lambda manifest, _: manifest.update(format=FORMAT + 1), "Upgrade wave-dsl"),
        (lambda manifest, _: manifest["target"]["features"].append("warp drive"), "warp drive, which this"),
        (
            lambda manifest, _: manifest["target"].update(features=["riscv"]),
            "riscv, which this machine lacks",
        ),
        (lambda _, files: files.pop("0.vmfb"), "is damaged"),
        (lambda manifest, _: manifest.pop("variants"), "is damaged"),
    ],
)
def test_a_file_that_cannot_run_here(path, change, message):
    rewrite(path, change)
    with pytest.raises(wave.WaveError, match=message):
        wave.load(path)


def test_a_file_of_another_iree_is_compiled_again_or_refused(path, monkeypatch):
    rewrite(path, lambda manifest, files: manifest.update(iree="3.1.0") or files.update({"0.vmfb": b"old"}))
    assert_close(wave.load(path)(X, BIAS), expected(X))
    wave.load(path).save(path.with_name("renewed"))

    def not_installed():
        raise wave.WaveError("IREE's compiler is not installed", "")

    monkeypatch.setattr(compiler, "_version", not_installed)
    assert_close(wave.load(path.with_name("renewed"))(X, BIAS), expected(X))
    with pytest.raises(wave.WaveError, match=r"compiled by IREE 3\.1\.0, and the runtime here is 3\.14"):
        wave.load(path)


def test_a_gpus_file_has_code_for_any_alignment_and_refuses_other_devices(tmp_path):
    shifted_max.with_options(target="rocm:gfx942").compile(X, BIAS).save(tmp_path / "kernel")
    loaded = wave.load(tmp_path / "kernel")
    with pytest.raises(wave.WaveError, match="the target is rocm:gfx942, but the tensors are on device cpu"):
        loaded(X, BIAS)
    # The file's own MLIR and interface, run in the simulator.
    rewrite(tmp_path / "kernel", lambda manifest, _: manifest["target"].update(name="sim:gfx942"))
    simulated = wave.load(tmp_path / "kernel")
    for x in (X, X[:1], torch.randn(9, 27)[:, 1:25]):
        assert_close(simulated(x, BIAS), expected(x))
    assert len(simulated._jit.compilations) == 2


def test_what_cannot_be_saved_or_read(tmp_path):
    compiled = shifted_max.compile(X, BIAS)
    for mistake, message in [
        (lambda: compiled.save(tmp_path / "none" / "kernel"), "cannot write"),
        (lambda: compiled.save(tmp_path), "cannot write"),
        (lambda: compiled.save(3), "3 is not the path of a file"),
        (
            lambda: shifted_max.with_options(target="sim:sm_80").compile(X, BIAS).save(tmp_path / "k"),
            "cuda:sm_80",
        ),
        (lambda: wave.load(tmp_path / "kernel"), "cannot read"),
    ]:
        with pytest.raises(wave.WaveError, match=message):
            mistake()
    assert not [*tmp_path.iterdir(), *tmp_path.parent.glob("*.part")]


@pytest.mark.parametrize("target", ["cpu", "sim:gfx942"])
def test_dynamic_rows_may_have_one_element(target):
    @wave.kernel(dynamic=[M, N], target=target)
    def doubled(x: Memory[M, N]):
        return wave.permute(wave.read(x) * 2, (N, M))

    compiled = doubled.compile(X)
    for shape in [(3, 1), (1, 3), (1, 1)]:
        x = torch.randn(shape)
        assert torch.equal(compiled(x), x.T * 2)
