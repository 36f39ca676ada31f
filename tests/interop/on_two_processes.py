"""Run by test_sharding.py under torchrun. Any placement must give the result of one process."""

import itertools
import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import wave_dsl as wave
from wave_dsl import Memory, kernels

M, N = wave.symbols("M N")
interpreted = wave.kernel(target="interpret")


@interpreted
def numbered(x: Memory[M, N], y: Memory[N], gain: float):
    return wave.read(x) * gain + wave.read(y) * wave.index(M), wave.read(y) / M


@interpreted
def centred(x: Memory[M, N], y: Memory[N], gain: float):
    return wave.read(x) * gain - wave.max(wave.read(x) + wave.read(y), dim=N), wave.read(y)


@interpreted
def tallied(x: Memory[M, N], y: Memory[N], gain: float):
    wave.atomic_add(wave.read(x) * gain, y)
    wave.write(wave.read(x) + 1, x)


@interpreted
def weighed(x: Memory[M, N], y: Memory[N], gain: float):
    counts = wave.zeros([N], wave.i64)
    wave.atomic_add(wave.read(x) > 0, counts)
    return wave.read(x) * wave.read(y), wave.sum(wave.read(x), dim=M) * gain, counts


@interpreted
def totalled(x: Memory[M, N], y: Memory[N], gain: float):
    wave.write(wave.sum(wave.read(x), dim=M), y)


def placed(tensor, placement):
    if placement == Partial():
        return DTensor.from_local(tensor / 2, mesh, [placement])
    return distribute_tensor(tensor.clone(), mesh, [placement])


def check_every_placement():
    rows, columns = [Replicate(), Shard(0), Shard(1), Partial()], [Replicate(), Shard(0)]
    for kernel, shape, *placements in itertools.product(
        [numbered, centred, tallied, weighed, totalled], [(5, 3), (1, 4)], rows, columns
    ):
        whole, gain = [torch.randn(shape), torch.randn(shape[1])], torch.rand(()).item()
        parts = [placed(*pair) for pair in zip(whole, placements)]
        if kernel is tallied and Partial() in placements:
            with pytest.raises(wave.WaveError, match="`x` is written, but is a partial sum"):
                kernel(*parts, gain)
            continue
        got, want = kernel(*parts, gain) or (), kernel(*whole, gain) or ()
        assert_close([x.full_tensor() for x in (*got, *parts)], [*want, *whole])


def check_that_parallel_work_moves_no_data():
    x, y = placed(torch.randn(6, 4), Shard(0)), placed(torch.randn(4), Replicate())
    with CommDebugMode() as traffic:
        result, _ = centred(x, y, 2.0)
    assert (traffic.get_total_counts(), result.placements) == (0, (Shard(0),))
    compiled = torch.compile(centred, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, y, 2.0)[0].full_tensor(), result.full_tensor())
    before = x.full_tensor()
    torch.compile(tallied, backend="aot_eager", fullgraph=True)(x, y, 2.0)
    assert_close(x.full_tensor(), before + 1)
    with pytest.raises(wave.WaveError, match="`x` is a DTensor, but `y` is not"):
        centred(x, torch.randn(4), 2.0)


def check_that_sums_are_left_partial():
    x, y = placed(torch.randn(6, 4), Shard(0)), placed(torch.randn(4), Replicate())
    for kernel in (weighed, torch.compile(weighed, backend="aot_eager", fullgraph=True)):
        assert [x.placements[0] for x in kernel(x, y, 2.0)] == [Shard(0), Partial(), Partial()]
    with CommDebugMode() as traffic:
        weighed(x, y, 2.0)
    assert traffic.get_total_counts() == 0


def check_that_a_weight_s_derived_gradient_is_partial():
    @interpreted
    def normed(x: Memory[M, N], weight: Memory[N]):
        return wave.read(x) * wave.rsqrt(wave.sum(wave.read(x) ** 2, dim=N)) * wave.read(weight)

    @interpreted
    def gated(x: Memory[M, N], weight: Memory[N]):
        return wave.read(x) * wave.read(weight) * wave.sin(wave.read(weight))

    @interpreted
    def looked_up(ids: Memory[M], table: Memory[N]):
        return wave.sin(wave.read(table, at={N: wave.read(ids)}))

    @interpreted
    def recurrent(x: Memory[M, N], gate: Memory[N]):
        start = [wave.Register[M, wave.f32](0)]
        return wave.loop(N, start)(lambda state: wave.tanh(state * wave.read(gate) + wave.read(x)))

    os.environ["WAVE_TARGET"] = "interpret"
    for function, batch, weight in [
        (normed, torch.randn(5, 4), torch.randn(4)),
        (gated, torch.randn(5, 4), torch.randn(4)),
        (looked_up, torch.tensor([0, 2, 2, 1, 2]), torch.randn(4)),
        (recurrent, torch.randn(5, 4), torch.randn(4)),
        (kernels.linear, torch.randn(6, 4), torch.randn(3, 4)),
        (lambda x, weight: kernels.rms_norm(x, [4], weight), torch.randn(6, 4), torch.randn(4)),
        (kernels.embedding, torch.tensor([0, 2, 2, 1, 2]), torch.randn(3, 4)),
    ]:
        whole, parts = [batch, weight], [placed(batch, Shard(0)), placed(weight, Replicate())]
        whole_leaves, leaves = (
            [x.requires_grad_() for x in xs if x.is_floating_point()] for xs in (whole, parts)
        )
        with CommDebugMode() as traffic:
            got = torch.autograd.grad(result := function(*parts), leaves, result.detach())
        want = torch.autograd.grad(result := function(*whole), whole_leaves, result.detach())
        assert_close([x.full_tensor() for x in got], want)
        assert [x.placements[0] for x in got] == [Shard(0), Partial()][-len(got) :], (function, got)
        assert traffic.get_total_counts() == 0, function


def check_that_views_of_one_tensor_stay_one():
    @interpreted
    def bump_twice(x: Memory[N], out: Memory[N]):
        for _ in range(2):
            wave.write(wave.read(x) + 1, out)

    y = placed(torch.zeros(3, 4), Shard(1))
    bump_twice(y[0], y[0])
    bump_twice(y[0], y[1])
    assert y.full_tensor()[:, 0].tolist() == [2, 3, 0]


def check_the_library_on_uneven_shards():
    os.environ["WAVE_TARGET"] = "interpret"
    x, w, labels, offsets = (
        torch.randn(3, 3, 4),
        torch.randn(3, 4),
        torch.randint(3, (3, 4)),
        torch.tensor([0, 3]),
    )
    for function, *arguments in [
        (lambda x, w: kernels.layer_norm(x, [3, 4], w), (x, Shard(1)), (w, Partial())),
        (kernels.cross_entropy, (x, Shard(0)), (labels, Shard(0))),
        (kernels.matmul, (x, Shard(0)), (w.T[None], Shard(0))),
        (
            lambda q, k: kernels.scaled_dot_product_attention(q, k, k, enable_gqa=True),
            (torch.randn(1, 6, 3, 4), Shard(1)),
            (x[None], Shard(1)),
        ),
        (lambda x: kernels.cumsum(x, 1), (x[:2, :2], Partial())),
        (kernels.conv2d, (x[None], Shard(1)), (x[..., None, :2], Shard(0))),
        (
            kernels.grouped_matmul,
            (w, Partial()),
            (torch.randn(1, 4, 4), Shard(1)),
            (offsets, Replicate()),
        ),
        (kernels.linear, (x, Shard(0)), (w, Shard(0)), (w[:, 0], Replicate())),
        (lambda x: kernels.topk(x, 2, 1).values, (x, Shard(1))),
        (lambda ids, w: kernels.embedding(ids, w, 1), (labels, Shard(0)), (w, Shard(1))),
        (
            lambda x, w: kernels.conv2d(x, w, stride=2, padding=1),
            (x[None].to(memory_format=torch.channels_last), Shard(2)),
            (x[..., None, :2], Shard(0)),
        ),
        (
            lambda x, edges: kernels.varlen_attention(x, x, x, edges, edges),
            (x, Shard(1)),
            (offsets, Replicate()),
        ),
    ]:
        whole, parts = [x.clone() for x, _ in arguments], [placed(*pair) for pair in arguments]
        leaves = [x.requires_grad_() for x in (*whole, *parts) if x.is_floating_point()]
        got, want = function(*parts).full_tensor(), function(*whole)
        assert_close(got, want)
        grads, half = torch.autograd.grad(got.sin().sum() + want.sin().sum(), leaves), len(leaves) // 2
        assert_close([x.full_tensor() for x in grads[half:]], grads[:half])


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sharding.py"))["main"](mesh)
check_every_placement()
check_that_parallel_work_moves_no_data()
check_that_sums_are_left_partial()
check_that_a_weight_s_derived_gradient_is_partial()
check_that_views_of_one_tensor_stay_one()
check_the_library_on_uneven_shards()
dist.destroy_process_group()
