"""Mistakes in a kernel's signature, options and constraints."""

import pytest
import torch

import wave_dsl as wave
from wave_dsl import (
    HardwareConstraint as Hardware,
    Memory,
    Register,
    TilingConstraint as Tiling,
    WaveConstraint as Wave,
    WorkgroupConstraint as Workgroup,
    f32,
)

M, N, K, BLOCK = wave.symbols("M N K BLOCK")
X = torch.ones(8, 40)


@wave.kernel
def total(x: Memory[M, N], out: Memory[M]):
    wave.write(wave.sum(wave.read(x), dim=N), out)


def unannotated():
    @wave.kernel  # here
    def kernel(x: Memory[M], n):
        pass


def variadic():
    @wave.kernel  # here
    def kernel(*xs: Memory[M]):
        pass


def undefined_annotation():
    @wave.kernel  # here
    def kernel(x: "Memory[Q]"):  # noqa: F821
        pass


def returns_a_memory():
    @wave.kernel  # here
    def kernel(x: Memory[M, N]):
        return x

    kernel(X)


def step_against_its_constraint():
    @wave.kernel([Tiling(N, 16)])
    def kernel(x: Memory[M, N]):
        @wave.reduction(N, step=8)  # here
        def _():
            wave.write(0, x)

    kernel.compile(X)


def loop_over_workgroups():
    @wave.kernel([Workgroup(N, 16)])  # here
    def kernel(x: Memory[M, N]):
        wave.reduction(N)(lambda: wave.write(0, x))

    kernel.compile(X)


def update_raced_by_workgroups():
    @wave.kernel([Workgroup(N, 16)])  # here
    def kernel(x: Memory[M, N], counts: Memory[M]):
        wave.write(wave.read(counts) + 1, counts)
        return wave.read(x)

    kernel.compile(X, torch.zeros(8))


DEFINITIONS = {
    "parameter `n` of kernel `kernel` has no annotation": unannotated,
    "a variable number of arguments": variadic,
    "the annotation of `x` cannot be evaluated": undefined_annotation,
    "cannot return this": returns_a_memory,
    "fixes step=8, but its constraint asks for 16": step_against_its_constraint,
    "the kernel loops over it": loop_over_workgroups,
    "`counts` lacks it": update_raced_by_workgroups,
    "needs a function": lambda: wave.kernel([])(int),
    "wave.symbols takes a string": lambda: wave.symbols(["M"]),
    "M appears twice": lambda: Memory[M, M],
    "16 is not a dimension": lambda: Memory[M, 16],
    "not an element type": lambda: Memory[M, torch.uint16],
    "used outside a kernel": lambda: Register[M, f32](0),
    "no option `block`": lambda: total.with_options(block=4),
    "unknown target 'tpu'": lambda: total.with_options(target="tpu"),
    "unknown CPU `z80`": lambda: wave.kernel(target="cpu:z80"),
    "not a list of constraints": lambda: wave.kernel(Tiling(N, 8)),
    "subs must be a dict": lambda: total.with_options(subs=[8]),
    "'BLOCK' is not a symbol": lambda: total.with_options(subs={"BLOCK": 8}),
    "subs[BLOCK] is not a number": lambda: total.with_options(subs={BLOCK: K}),
    "subs[BLOCK] is -8, which is no tile size": lambda: total.with_options(subs={BLOCK: -8}),
    "the tile of M is 2.5": lambda: Workgroup(M, 2.5),
    "the grid has no axis 3": lambda: Workgroup(M, 8, 3),
    "threads_per_wave is 0": lambda: Hardware(threads_per_wave=0),
    "the grid has no axis True": lambda: Workgroup(M, 8, True),
    "no GPU has waves of 48 threads": lambda: Hardware(threads_per_wave=48),
    "no GPU has waves of 256 threads": lambda: Hardware(threads_per_wave=256),
    "mma_type 'banana' names no matrix instruction": lambda: Hardware(mma_type="banana"),
    "mma_type '16x7x16' names no matrix instruction": lambda: Hardware(mma_type="16x7x16"),
    "mma_type 16 names no matrix instruction": lambda: Hardware(mma_type=16),
    "vector_shapes must be a dict": lambda: Hardware(vector_shapes=[1]),
    "dynamic names K": lambda: total.with_options(dynamic=[K])(X, X[:, 0].clone()),
    "but the arguments give it size 40": lambda: total.with_options(subs={N: 8})(X, X[:, 0].clone()),
    "the interpreter compiles nothing": lambda: total.with_options(target="interpret").compile(X, X[:, 0]),
}

CONSTRAINTS = {
    "a constraint names K": lambda: [Tiling(K, 8)],
    "given as both 8 and 16": lambda: [Tiling(N, 8), Tiling(N, 16)],
    "BLOCK/3 = 8/3, which is no tile size": lambda: [Workgroup(M, BLOCK / 3)],
    "both spread along axis 0": lambda: [Workgroup(M, 4, 0), Workgroup(N, 4, 0)],
    "both spread over workgroups and given a loop step": lambda: [Workgroup(N, 8), Tiling(N, 8)],
    "3, does not divide its workgroup tile, 8": lambda: [Workgroup(M, BLOCK), Wave(M, 3)],
    "16, is larger than its tile, 8": lambda: [Tiling(N, 8), Hardware(vector_shapes={N: 16})],
}


@pytest.mark.parametrize("message", DEFINITIONS)
def test_mistake(message, blamed):
    with blamed(DEFINITIONS[message], message):
        DEFINITIONS[message]()


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("message", CONSTRAINTS)
def test_a_bad_constraint_is_blamed_where_it_was_made(message, blamed):
    out = torch.zeros(8)
    with blamed(CONSTRAINTS[message], message):
        total.with_options(constraints=CONSTRAINTS[message](), subs={BLOCK: 8})(X, out)
    assert not out.any()


def test_a_reduced_dimension_is_not_spread_over_workgroups(blamed):
    def call():
        split = Workgroup(N, 16)  # here
        total.with_options(constraints=[split])(X, out)

    out = torch.zeros(8)
    with blamed(call, "N cannot be spread over workgroups: the kernel reduces over it"):
        call()
    assert not out.any()
