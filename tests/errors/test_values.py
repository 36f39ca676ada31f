"""Mistakes in a kernel's expressions."""

import math

import pytest
import sympy
import torch

import wave_dsl as wave
from wave_dsl import Register, f32, i32, read

M, N, K = wave.symbols("M N K")


@wave.kernel
def other(x: wave.Memory[M, N]):
    return read(x)


MISTAKES = {
    "if on a register": ("wave.where", lambda x, out: 1 if read(x) > 0 else 2),
    "builtin max": ("no single truth value", lambda x, out: max(read(x), 0)),
    "if on a size": ("wave.constexpr", lambda x, out: 1 if N > 4 else 2),
    "if on a bare size": ("a size is symbolic", lambda x, out: 1 if N else 2),
    "if on the equality of a size": ("a size is symbolic", lambda x, out: 1 if N == 5 else 2),
    "if on two sizes": ("a size is symbolic", lambda x, out: 1 if M == N else 2),
    "if on a chain of sizes": ("a size is symbolic", lambda x, out: 1 if M == N == K else 2),
    "if on two conditions": ("a size is symbolic", lambda x, out: 1 if (M > 2) & (N > 2) else 2),
    "sizes or dimensions": ("could mean their sizes", lambda x, out: wave.where(x.dims[0] == N, 1, 2)),
    "product of sizes or dimensions": ("could mean their sizes", lambda x, out: 2.0 * (x.dims[0] == N)),
    "size times sizes or dimensions": ("could mean their sizes", lambda x, out: N * (x.dims[0] == N)),
    "sum of sizes or dimensions": ("could mean their sizes", lambda x, out: read(x) * (1 + (x.dims[0] == N))),
    "size divided by zero": ("divided by zero", lambda x, out: wave.dim("G", N // 0)),
    "range of a size": ("a size is symbolic", lambda x, out: range(N)),
    "int of a size": ("a size is symbolic", lambda x, out: int(N)),
    "math on a size": ("a size is symbolic", lambda x, out: math.sqrt(N)),
    "math on a register": ("wave.exp, not math.exp", lambda x, out: math.exp(read(x))),
    "odd size expression": ("cannot compute the size expression", lambda x, out: read(x) * sympy.gamma(N)),
    "indexed register": ("cannot be indexed", lambda x, out: read(x)[0]),
    "matmul operator": ("wave.mma", lambda x, out: read(x) @ read(x)),
    "tensor method": ("no attribute `sum`", lambda x, out: read(x).sum()),
    "missing argument": ("dim", lambda x, out: wave.sum(read(x))),
    "arithmetic on a memory": ("`x` is a Memory", lambda x, out: x + 1),
    "compared memory": ("`x` is a Memory", lambda x, out: x == 0),
    "if on the parity of a size": ("a size is symbolic", lambda x, out: 1 if N % 2 != 0 else 2),
    "indexed memory": ("`x` is a Memory", lambda x, out: x[0]),
    "function of a memory": ("Read it first", lambda x, out: wave.exp(x)),
    "captured tensor": ("as a Memory argument", lambda x, out: read(x) + torch.ones(5)),
    "string operand": ("got a str", lambda x, out: read(x) + "1"),
    "huge integer": ("does not fit in 64 bits", lambda x, out: read(x) + 2**63),
    "choice that would wrap": (
        "does not fit in i32",
        lambda x, out: wave.where(True, read(x).to(i32), 2**40),
    ),
    "init that would wrap": ("does not fit in i32", lambda x, out: wave.min(read(x).to(i32), 2**40, dim=N)),
    "infinite integer": ("does not fit in i32", lambda x, out: Register[M, i32](-math.inf)),
    "fraction in an integer": ("0.5 does not fit in i32", lambda x, out: Register[M, i32](0.5)),
    "register without a type": ("needs dimensions", lambda x, out: Register(0)),
    "bits of floats": ("`and` is not defined on f32", lambda x, out: read(x) & 1),
    "shifted floats": ("`shl` is not defined on f32", lambda x, out: read(x) << 1),
    "negated booleans": ("`neg` is not defined on i1", lambda x, out: -(read(x) > 0)),
    "float condition": ("must be i1, not f32", lambda x, out: wave.where(read(x), 1, 2)),
    "unknown dtype": ("not an element type", lambda x, out: wave.cast(read(x), torch.complex64)),
    "dtype as a string": ("'f16' is not a device", lambda x, out: read(x).to("f16")),
    "keyword of to": ("no argument `type`", lambda x, out: read(x).to(type=f32)),
    "partial permutation": ("no reordering", lambda x, out: wave.permute(read(x), (N,))),
    "register without a dtype": ("needs an element type", lambda x, out: Register[M](0)),
    "register too narrow": ("cannot fill a register", lambda x, out: Register[M, f32](read(x))),
    "unsized register": ("K has no size", lambda x, out: Register[K, f32](0)),
    "unsized index": ("K has no size", lambda x, out: wave.index(K)),
    "unsized symbol": ("K has no size", lambda x, out: read(x) * K),
    "read of a register": ("expected a Memory", lambda x, out: read(read(x))),
    "swapped write": ("wave.write(value, memory)", lambda x, out: wave.write(x, read(x))),
    "value too wide": ("the value has dimension N", lambda x, out: wave.write(read(x), out)),
    "mask too wide": ("the mask has dimension N", lambda x, out: wave.write(0, out, mask=read(x) > 0)),
    "integer mask": ("a mask must be i1", lambda x, out: read(x, mask=wave.index(N))),
    "axis number": ("1 is not a dimension", lambda x, out: wave.sum(read(x), dim=1)),
    "absent dimension": ("cannot reduce over N", lambda x, out: wave.max(read(out), dim=N)),
    "repeated dimension": ("N appears twice", lambda x, out: wave.sum(read(x), dim=(N, N))),
    "init too wide": ("init has dimension N", lambda x, out: wave.sum(read(x), read(x), dim=N)),
    "mma of nothing": ("needs to know what to contract", lambda x, out: wave.mma(read(x), read(x))),
    "mma that keeps all": ("no dimension to contract", lambda x, out: wave.mma(read(x), read(x), read(x))),
    "mma of one side": ("cannot contract N", lambda x, out: wave.mma(read(x), read(out), dim=N)),
    "mma of booleans": ("not defined on i1", lambda x, out: wave.mma(read(x) > 0, read(x) > 0, dim=N)),
    "mma into integers": ("cannot accumulate", lambda x, out: wave.mma(read(x), read(x), read(out).to(i32))),
    "mma into too little": ("lacks dimension N", lambda x, out: wave.mma(read(x), read(out), 0.0)),
    "kernel in a kernel": ("inside another kernel", lambda x, out: other(x)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name, refused_in_a_kernel):
    message, mistake = MISTAKES[name]
    refused_in_a_kernel(mistake, message)
