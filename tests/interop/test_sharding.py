"""Which dimensions may be sharded, and DTensors on two processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read
from wave_dsl.jit.runner import listed

B, M, N = wave.symbols("B M N")


def looped(trip, over=N, kept=(B, M), init=0, loop=wave.reduction, **options):
    def body(x, out):
        given = {name: option() if callable(option) else option for name, option in options.items()}
        return loop(over, init_args=[Register[*kept, f32](init)], **given)(lambda acc: trip(x, acc))

    return body


def made(write, dims=(M, N), then=lambda memory: memory):
    def body(x, out):
        write(read(x), memory := wave.zeros(dims, f32))
        return then(memory)

    return body


def total(x):
    return wave.sum(read(x), dim=B)


def adding(x, acc):
    return wave.sum(read(x), acc, dim=N)


def adding_in_two_loops(x, acc):
    return wave.reduction(M, init_args=[acc])(lambda inner: wave.sum(read(x), inner, dim=(M, N)))


def adding_an_outer_sum(x, out):
    whole = wave.sum(read(x), dim=(M, N))
    return wave.loop(N, init_args=[Register[B, f32](0)])(lambda acc: acc + whole)


def scattering(write):
    return lambda x, memory: write(wave.sum(x, dim=B), memory, at={M: wave.index(M) // 2})


# A + marks a dimension along which some result is a partial sum.
BODIES = {
    "elementwise": ("B M N", lambda x, out: read(x) + read(out)),
    "greatest": ("B M", lambda x, out: wave.max(read(x), dim=N)),
    "scanned": ("B N", lambda x, out: wave.cumsum(read(x), dim=M)),
    "position": ("M N", lambda x, out: read(x) + wave.index(B)),
    "size": ("B N", lambda x, out: read(x) / M),
    "size of a new dimension": ("B N", lambda x, out: read(x) + wave.index(wave.dim("half", M // 2))),
    "gathered": ("B N", lambda x, out: read(x, at={M: 0})),
    "split": ("B M", lambda x, out: read(wave.split(x, N, (wave.dim("a", 2), wave.dim("b", 2))))),
    "constant": ("B M", lambda x, out: read(x) * read(wave.constant(torch.ones(4), [N]))),
    "selected": ("B M", lambda x, out: wave.argmax(read(x), dim=N)),
    "atomic": ("M N", lambda x, out: [wave.atomic_add(read(x), out)][:0]),
    "scattered": ("N", lambda x, out: wave.write(read(x), out, at={M: read(x).to(wave.i64)})),
    "sum": ("B+ M N", lambda x, out: total(x)),
    "product": ("B M N+", lambda x, out: wave.mma(read(x), read(out), dim=N).to(wave.bf16)),
    "mixed": ("B+ M N", lambda x, out: (read(x) * read(out), total(x), read(out))),
    "linear": ("B+ M+ N", lambda x, out: -wave.sum(total(x) * read(out) - total(x) / 2, dim=M)),
    "masked sum": ("B+ M N", lambda x, out: wave.where(read(out) > 0, total(x), 0)),
    "masked by another number": ("M N", lambda x, out: wave.where(read(out) > 0, total(x), 1)),
    "masked by itself": ("M N", lambda x, out: wave.where(total(x) > 0, total(x), 0)),
    "bias": ("M N", lambda x, out: total(x) + read(out)),
    "init": ("M N", lambda x, out: wave.sum(read(x), 1, dim=B)),
    "mean": ("M N", lambda x, out: total(x) / B),
    "squared": ("M N", lambda x, out: total(x) * total(x)),
    "divisor": ("M N", lambda x, out: read(out) / total(x)),
    "used by its terms": ("M N", lambda x, out: read(x) * total(x)),
    "counted": ("B+ M N", lambda x, out: wave.sum(read(x) > 0, dim=B).to(wave.i32)),
    "widened count": ("M N", lambda x, out: wave.sum(read(x) > 0, dim=B).to(wave.i32).to(wave.i64)),
    "truncated": ("M N", lambda x, out: (total(x) / 2).to(wave.i64)),
    "eight bits": ("M N", lambda x, out: total(x).to(wave.f8e5m2)),
    "written sum": ("B+ M N", lambda x, out: wave.write(total(x), out)),
    "partly written sum": ("M N", lambda x, out: wave.write(total(x), out, mask=total(x) > 0)),
    "loop": ("B M N+", looped(adding)),
    "loop over positions": ("B M N+", looped(lambda x, acc: acc - read(x) + 1, loop=wave.loop)),
    "two loops": ("B M+ N+", looped(adding_in_two_loops, kept=[B])),
    "loop with an init": ("B M", looped(adding, init=1)),
    "bounded": ("B", looped(adding, stop=lambda: wave.index(M))),
    "counted tiles": ("B M", looped(lambda x, acc: adding(x, acc) + 1, step=3)),
    "decay": ("B+ M", looped(lambda x, acc: acc / 2 + total(x), kept=[M], loop=wave.loop)),
    "outer sum": ("B M+", adding_an_outer_sum),
    "added to zeros": ("B+ M N", made(wave.atomic_add)),
    "read back": ("B+ M N", made(wave.atomic_add, then=lambda memory: read(memory) * 2)),
    "read back and squared": ("M N", made(wave.atomic_add, then=lambda memory: read(memory) ** 2)),
    "greatest in zeros": ("M N", made(wave.atomic_max)),
    "embedded": ("B+ N+", made(lambda x, memory: wave.atomic_add(x, memory, at={M: x.to(wave.i64)}), [M])),
    "sums added at positions": ("B+ N", made(scattering(wave.atomic_add))),
    "sums that meet": ("N", made(scattering(wave.write))),
}


def kernel_of(body, **options):
    @wave.kernel(target="interpret", **options)
    def kernel(x: Memory[B, M, N], out: Memory[M, N]):
        return body(x, out)

    return kernel


def arguments():
    return {"x": torch.randint(-2, 3, (5, 3, 4)).float(), "out": torch.randint(-2, 3, (3, 4)).float()}


def spelled(contract):
    return " ".join(dim + "+" * bool(partial) for dim, partial in contract.parallel)


def outputs(kernel, contract, tensors):
    tensors = {name: x.clone() for name, x in tensors.items()}
    return tensors | dict(zip((x.name for x in contract.returned.buffers), listed(kernel(**tensors))))


@pytest.mark.parametrize("name", BODIES)
def test_parallel_dimensions(name):
    kernel, whole = kernel_of(BODIES[name][1]), arguments()
    contract = kernel._operator.contract(whole)
    assert spelled(contract) == BODIES[name][0]
    dims = {x.name: x.dims for x in (*contract.buffers.values(), *contract.returned.buffers)}
    for dim, partial in contract.parallel:
        pieces = [
            x.tensor_split([2, 2], dims[name].index(dim)) if dim in dims[name] else [x] * 3
            for name, x in whole.items()
        ]
        shards = [outputs(kernel, contract, dict(zip(whole, shard))) for shard in zip(*pieces)]
        for name, want in outputs(kernel, contract, whole).items():
            parts = [shard[name] for shard in shards]
            if dim in dims[name]:
                parts = [torch.cat(parts, dims[name].index(dim))]
            for got in [sum(parts)] if name in partial else parts:
                torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_dimension_with_a_given_size_is_not_parallel():
    assert spelled(kernel_of(lambda x, out: read(x), subs={M: 3})._operator.contract(arguments())) == "B N"


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("on_two_processes.py")
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", script], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "mlp: the same as in one process, with the result as Shard(dim=1)",
        "attention: the same as in one process, with the result as Shard(dim=1)",
    ]
