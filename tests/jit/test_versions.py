"""Which calls share a compiled version."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory
from wave_dsl.jit.arguments import check_call
from wave_dsl.kernels.layers import plain_linear

M, N, BLOCK = wave.symbols("M N BLOCK")


@pytest.fixture
def scale():
    @wave.kernel
    def scale(x: Memory[M, N], factor: wave.constexpr = 2):
        return wave.read(x) * (factor[0] if isinstance(factor, tuple) else factor)

    return scale


def dynamic_dims(version):
    return set(version._jit.shapes.dynamic)


def test_the_second_size_of_a_class_compiles_a_version_for_any(scale, lowerings):
    first, second, third = (scale.compile(torch.empty(shape)) for shape in [(20, 30), (21, 30), (500, 17)])
    assert (dynamic_dims(first), dynamic_dims(second)) == (set(), {"M", "N"})
    assert third is second is scale.compile(torch.empty(40, 99)[:, :50])
    assert scale.compile(torch.empty(20, 30)) is first
    assert len(lowerings) == 2


def test_dynamic_asks_for_any_size_at_once(scale):
    kernel = scale.with_options(dynamic=[M])
    version = kernel.compile(torch.empty(20, 30))
    assert dynamic_dims(version) == {"M"}
    assert kernel.compile(torch.empty(900, 30)) is version


def test_static_names_the_only_sizes_that_are_compiled_for(scale):
    kernel = scale.with_options(static=[N])
    version = kernel.compile(torch.empty(20, 30))
    assert dynamic_dims(version) == {"M"} and kernel.compile(torch.empty(900, 30)) is version
    assert dynamic_dims(kernel.compile(torch.empty(20, 31))) == {"M"}
    assert dynamic_dims(scale.with_options(static=[]).compile(torch.empty(20, 30))) == {"M", "N"}
    assert not dynamic_dims(kernel.with_options(static=None).compile(torch.empty(20, 30)))


def test_under_static_a_gpu_still_begins_with_exact_sizes(scale):
    kernel = scale.with_options(static=[N], target="cuda:sm_80")
    versions = [kernel.compile(torch.empty(shape)) for shape in [(20, 30), (21, 30), (22, 31)]]
    assert [*map(dynamic_dims, versions)] == [set(), {"M"}, {"M"}]


@pytest.mark.parametrize(
    "options,words",
    [
        ({"static": [BLOCK]}, "static names BLOCK"),
        ({"static": [M], "dynamic": [M]}, "both dynamic and static"),
    ],
)
def test_a_mistake_in_static_is_refused(scale, options, words):
    with pytest.raises(wave.WaveError, match=words):
        scale.with_options(**options)(torch.ones(3, 3))


@pytest.mark.parametrize("static", [[], [N]])
def test_under_static_the_order_of_calls_decides_nothing(static):
    @wave.kernel(static=static)
    def gram(x: Memory[M, N]):
        return wave.mma(wave.read(x), wave.read(x, at={M: wave.index(wave.dim("other", M))}), dim=N)

    whole = torch.empty(300, 600)
    calls = [
        whole,
        whole[:40],
        whole[:, :300],
        whole[:, :300].clone(),
        whole[:1].expand(300, -1),
        whole[:200],
    ]

    def versions(calls):
        kernel = gram.with_options()
        return [kernel.compile(x).mlir for x in calls]

    assert versions(calls) == versions(calls[::-1])[::-1]


def test_a_product_of_any_size_is_fitted_to_few_rows_and_a_shallow_depth():
    def ceilings(rows, depth):
        version = plain_linear.compile(torch.empty(rows, depth), torch.empty(512, depth))
        return dict(version._jit.shapes.alignment.ceilings)

    assert ceilings(25, 384) == {"...0": 32, "K": 512}
    assert [ceilings(n, 1024).get("...0") for n in (4, 5, 8, 9, 17, 33, 65, 129)] == [
        None, 6, 8, 12, 24, 48, 96, None,
    ]  # fmt: skip
    assert ceilings(500, 2000) == ceilings(24, 20) == {}


def test_a_size_that_dim_fixes_fixes_what_is_made_of_it():
    @wave.kernel(static=[])
    def pairs(x: Memory[M, N]):
        wave.dim("N", 40)
        return wave.read(x, at={N: 2 * wave.index(wave.dim("half", N // 2))})

    assert dynamic_dims(pairs.compile(torch.empty(30, 40))) == {"M"}


def test_each_class_of_size_stride_and_dtype_has_a_version_of_its_own(scale, lowerings):
    large = torch.empty(40, 40)
    for x in [large, large[:1], large[:5], large[:0], large.T, large[:, ::2], large.half()] * 2:
        assert not dynamic_dims(scale.compile(x))
    assert len(lowerings) == 7


def test_the_code_for_a_size_does_not_depend_on_the_sizes_before_it(scale):
    def after(*lengths):
        kernel = scale.with_options()
        return [kernel.compile(torch.empty(n, n)) for n in (*lengths, 300)][-1].mlir

    assert after(1, 3, 17, 18) == after(2000, 1000)


def test_a_head_width_stays_specialised(example):
    attention = example("attention").attention
    _, version = (attention.compile(*torch.empty(3, 1, 1, length, 32)) for length in (100, 200))
    assert dynamic_dims(version) == {"M", "N"}


def test_a_tile_computed_from_a_size_keeps_that_size_fixed(scale):
    kernel = scale.with_options(constraints=[wave.WorkgroupConstraint(M, M / 2)])
    for m in (20, 40, 60):
        assert (
            kernel.compile(torch.empty(m, 30))._jit.launches[-1].stages["schedule"].grid[0].workgroup
            == m // 2
        )


def test_constexprs_that_are_equal_but_trace_differently_are_kept_apart(scale, lowerings):
    x = torch.empty(3, 3, dtype=torch.bool)
    for factor in [1, 1.0, True, 0.0, -0.0, (1,), (1.0,)] * 2:
        scale.compile(x, factor)
    assert len(lowerings) == 7
    assert scale.compile(x, float("nan")) is scale.compile(x, factor=float("nan"))


def test_the_target_comes_from_the_option_then_the_environment(scale, monkeypatch):
    def target_of(kernel):
        return kernel.compile(torch.empty(3, 3)).stages["schedule"].splitlines()[0]

    assert target_of(scale) == "plan for cpu"
    monkeypatch.setenv("WAVE_TARGET", "cpu:x86-64-v2")
    assert target_of(scale) == "plan for cpu:x86-64-v2"
    assert target_of(scale.with_options(target="cpu:neoverse-n1")) == "plan for cpu:neoverse-n1"


def test_with_options_leaves_the_original_alone(scale):
    def plan(kernel):
        return kernel.compile(torch.empty(100, 100)).stages["schedule"]

    tiled = scale.with_options(constraints=[wave.WorkgroupConstraint(M, BLOCK)], subs={BLOCK: 7})
    other = tiled.with_options(subs={BLOCK: 9}, dynamic=[N])
    assert "workgroup tile 9" in plan(other) and "dynamic: N" in plan(other)
    assert "workgroup tile 7" in plan(tiled) and "dynamic: nothing" in plan(tiled)
    assert "workgroup tile 7" not in plan(scale)


def test_a_compiled_kernel_runs_on_its_own_shapes_and_refuses_others(scale):
    x = torch.randn(20, 30)
    version = scale.with_options(dynamic=[M]).compile(x)
    for rows in (18, 3, 1):
        assert torch.equal(version(x[:rows]), 2 * x[:rows])
    for arguments in [(x[:, :29],), (x[:0],), (x.double(),), (x.T.contiguous().T,), (x, 3)]:
        with pytest.raises(wave.WaveError, match="`scale` was compiled for"):
            version(*arguments)


def test_stages_are_the_text_after_each_pass_in_order(example):
    stages = example("gemm").gemm.compile(*torch.empty(2, 64, 64)).stages
    landmarks = ["trace", "canonicalize", "schedule", "tile", "expand"]
    assert [name for name in stages if name in landmarks] == landmarks
    assert stages["trace"].startswith("kernel gemm {") and "res_idx=0) : f32[M, N]" in stages["trace"]
    assert "Mma(" in stages["tile"] and "Mma(" not in stages["expand"]


def test_a_dimension_made_in_the_kernel_varies_with_what_it_is_made_of(lowerings):
    @wave.kernel
    def windows(x: Memory[N], width: int):
        dims = wave.dim("width", width), wave.dim("half", N // 2), wave.dim("fixed", 40)
        return wave.Register[(*dims, wave.f32)](0)

    first = windows.compile(torch.empty(100), 20)
    assert dynamic_dims(first) == {"width"}
    assert windows.compile(torch.empty(100), 999) is first
    assert dynamic_dims(windows.compile(torch.empty(200), 20)) == {"width", "N", "half"}
    assert len(lowerings) == 2
    with pytest.raises(wave.WaveError, match="compiled for width of size 1 to 65536, not 0"):
        first(torch.empty(100), 0)


def test_which_optional_tensor_is_missing_is_part_of_the_version():
    @wave.kernel
    def shift(x: Memory[N], up: Memory[N] = None, down: Memory[N] = None):
        return wave.read(x) + (wave.read(up) if down is None else -wave.read(down))

    x = torch.ones(3)
    assert (shift(x, up=x).tolist(), shift(x, down=x).tolist()) == ([2] * 3, [0] * 3)


def test_options_may_name_the_dimension_of_a_missing_tensor():
    @wave.kernel([wave.TilingConstraint(M, 4)], dynamic=[M])
    def shift(x: Memory[N], by: Memory[M] = None):
        return wave.read(x) + (1 if by is None else wave.sum(wave.read(by), dim=M))

    assert not dynamic_dims(shift.compile(torch.ones(3)))
    assert shift.with_options(target="interpret")(torch.ones(3)).tolist() == [2] * 3


@pytest.mark.parametrize("family,device", [("cuda:sm_80", "cuda:1"), ("sim:sm_80", "cpu"), (None, "cpu")])
def test_a_kernel_without_tensors_runs_where_its_target_is(family, device, monkeypatch):
    @wave.kernel
    def double(n: int):
        return n * 2

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert check_call(double._jit.signature, (3,), {}, family).device == torch.device(device)


def test_the_widths_of_heads_stay_static_and_the_sides_of_a_product_do_not(example):
    d, e = wave.symbols("D E")

    @wave.kernel
    def weighted(q: Memory[M, d], k: Memory[N, d], v: Memory[N, e]):
        @wave.reduction(N, init_args=[wave.Register[M, e, wave.f32](0)])
        def total(acc):
            return wave.mma(wave.mma(wave.read(q), wave.read(k), dim=d), wave.read(v), acc)

        return total

    def second(kernel, shapes):
        fresh = kernel.with_options()
        return [fresh.compile(*(torch.empty(shape) for shape in shapes(n))) for n in (20, 30)][1]

    attention = second(weighted, lambda n: [(n, 32), (n, 32), (n, 48)])
    assert dynamic_dims(attention) == {"M", "N"}
    assert dynamic_dims(second(example("gemm").gemm, lambda n: [(n, n)] * 2)) == {"M", "N", "K"}
