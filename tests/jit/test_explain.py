"""`Kernel.explain`, and `WAVE_DUMP`."""

import re
from xml.etree import ElementTree

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, read

M, N, K = wave.symbols("M N K")
SVG = "{http://www.w3.org/2000/svg}"
TILES = [wave.WorkgroupConstraint(M, 64), wave.WorkgroupConstraint(N, 32), wave.TilingConstraint(K, 16)]
A, B = torch.empty(200, 48).half(), torch.empty(48, 96).half()


@wave.kernel(TILES)
def product(a: Memory[M, K], b: Memory[K, N]):
    return wave.exp(wave.mma(read(a), read(b), dim=K))


LINE = f"test_explain.py:{product.__wrapped__.__code__.co_firstlineno + 2}"


def cells(explanation):
    """What the picture says of each position. It must be well formed."""
    titles = ElementTree.fromstring(explanation._repr_html_()).iter(f"{SVG}title")
    return dict(title.text.rsplit(": ", 1) for title in titles)


def test_a_gpus_choices_in_the_users_names():
    text = str(product.with_options(target="cuda:sm_80").explain(A, B))
    for fact in [
        "product on cuda:sm_80, with M=200, K=48, N=96",
        "12 workgroups of 4 waves",
        "11% full: work for 12 of 108 processors",
        "a workgroup takes M=64 by N=32",
        f"K in steps of 16, at {LINE}",
        "lanes: 8 along M, 4 along N",
        "mma.sync 16x8x16",
        "`a`, as f16, M=64 by K=16",
        "of 163 KiB",
        "27.75 KiB in the tensors read, 75 KiB in those written",
        f"{2 * 200 * 48 * 96:,} in products",
    ]:
        assert fact in text


def test_the_picture_is_nvidias_documented_fragment():
    found = cells(product.with_options(target="cuda:sm_80").explain(A, B))
    for row in range(16):
        for column in range(8):
            assert found[f"M={row}, N={column}"] == f"wave 0, lane {row % 8 * 4 + column // 2}"


def test_a_cpus_lanes_are_a_vectors():
    explanation = product.with_options(target="cpu:x86-64-v3").explain(A, B)
    assert "a vector's elements: 8 along N" in str(explanation)
    assert "12 of 16 vector registers" in str(explanation)
    assert cells(explanation)["M=5, N=11"] == "lane 3"


def test_dynamic_sizes_are_the_calls_and_each_launch_has_its_part():
    dynamic = product.with_options(constraints=[], dynamic=[K], target="rocm:gfx942")
    text = str(dynamic.explain(torch.empty(2, 300_000), torch.empty(300_000, 2)))
    assert "K=300,000 (dynamic)" in text and "launch 2 of 2" in text and "2,400,000 in products" in text


def test_what_the_compiler_adds_has_a_line_and_a_name():
    @wave.kernel
    def convolve(x: Memory[...], w: Memory[M, K]):
        (along,), P = x.dims, wave.dim("P", x.dims[0] - K + 1)
        return wave.mma(read(x, at={along: wave.index(P) + wave.index(K)}), read(w), dim=K)

    @wave.kernel(target="cuda:sm_80")
    def total(x: Memory[N]):
        return wave.sum(wave.exp(read(x)), dim=N)

    for kernel, arguments, phrase in [
        (convolve, (torch.empty(1000), torch.empty(32, 9)), "(P + 1 K)="),
        (total, (torch.empty(1 << 22),), "(parts of N)=1"),
        (total, (torch.empty(1 << 22),), "full: 2.4 workgroups for each of 108 processors"),
        (
            product.with_options(target="cuda:sm_80"),
            torch.empty(2, 2047, 2047, dtype=wave.f16),
            "launch 3 of 3",
        ),
    ]:
        assert phrase in str(kernel.explain(*arguments))
        stages = "\n".join(kernel.compile(*arguments).stages.values())
        assert [x for x in stages.splitlines() if re.search(r"[A-Z]\w+\(", x) and "# test_" not in x] == []


def test_vectors_across_a_short_last_axis_are_pointed_out():
    @wave.kernel(target="cpu:x86-64-v4")
    def double(x: Memory[...]):
        return 2 * read(x)

    weights = torch.empty(256, 256, 3, 4)
    assert "try a longer last axis" in str(double.explain(weights[:, :, :, :3]))
    assert "try a longer last axis" not in str(double.explain(weights))


def test_names_stay_text_in_a_notebook():
    rows, columns = wave.symbols("<script> a&b</svg>")

    def kernel(x: Memory[rows, columns]):
        return read(x) + 1

    kernel.__name__ = "<img>"
    explanation = wave.kernel(kernel, target="rocm:gfx942").explain(torch.empty(64, 8))
    page = ElementTree.fromstring(explanation._repr_html_())
    assert "<img> on rocm:gfx942, with <script>=64" in "".join(page.itertext())
    assert "<script>=0, a&b</svg>=0" in cells(explanation)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize("shape", [(0, 0), (1, 1)])
def test_nothing_to_divide(shape, target):
    explanation = product.with_options(target=target).explain(*torch.empty(2, *shape))
    assert f"{2 * shape[0]} in products" in str(explanation)
    assert ElementTree.fromstring(explanation._repr_html_()).tag == "div"


@pytest.mark.parametrize("target,multiply", [("cpu:x86-64-v3", "vfmadd"), ("rocm:gfx942", "v_mfma")])
def test_a_dump_has_every_stage_with_the_users_line(target, multiply, tmp_path, monkeypatch):
    monkeypatch.setenv("WAVE_DUMP", str(tmp_path / "dump"))
    compiled = product.with_options(target=target).compile(A, B)
    (folder,) = (tmp_path / "dump").iterdir()
    files = {path.name[3:]: path.read_text() for path in sorted(folder.iterdir())}
    assert [*files] == [*(f"{name}.txt" for name in compiled.stages), "module.mlir", "assembly.s"]
    assert files["module.mlir"] == compiled.mlir
    assert f"function=exp) : f32[M, N]  # {LINE}" in files["trace.txt"]
    assert re.search(f"{multiply}.*# {LINE}$", files["assembly.s"], re.MULTILINE)


def test_a_dump_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WAVE_DUMP", str(tmp_path / "file"))
    with pytest.raises(wave.WaveError, match="WAVE_DUMP names"):
        product.with_options()(A, B)
