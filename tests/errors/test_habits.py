"""Mistakes that come of habits from PyTorch, NumPy, Triton and the first Wave."""

import numpy
import pytest
import torch
import torch.nn.functional as F

import wave_dsl as wave
from wave_dsl import Memory, Register, f32, read
from wave_dsl.tracing.misspellings import meant_by

M, N = wave.symbols("M N")
X = torch.ones(3, 5)

IN_A_KERNEL = {
    "torch function": ("wave.exp", lambda x, out: torch.exp(read(x))),
    "torch function that we lack": ("`softmax` is PyTorch's", lambda x, out: torch.softmax(read(x), -1)),
    "torch layer": ("is PyTorch's", lambda x, out: F.relu(read(x))),
    "torch function of a memory": ("wave.sum", lambda x, out: torch.sum(x)),
    "torch tensor of sizes": ("a size is symbolic", lambda x, out: torch.zeros((M, N))),
    "torch range of a size": ("a size is symbolic", lambda x, out: torch.arange(N)),
    "tensor on the left": ("as a Memory argument", lambda x, out: torch.ones(5) * read(x)),
    "numpy function": ("NumPy cannot", lambda x, out: numpy.exp(read(x))),
    "numpy array": ("as a Memory argument", lambda x, out: read(x) * numpy.ones(5)),
    "builtin sum": ("wave.sum", lambda x, out: sum(read(x))),
    "builtin round": ("wave.round", lambda x, out: round(read(x))),
    "builtin len": ("its symbol", lambda x, out: len(x)),
    "builtin float": ("no Python number", lambda x, out: float(wave.sum(read(out), dim=M))),
    "chained comparison": ("&", lambda x, out: 0 < wave.index(N) < 3),
    "loop over rows": ("`x` is a Memory", lambda x, out: [row for row in x]),  # noqa: C416
    "shape": ("its symbol", lambda x, out: x.shape[1]),
    "stride": ("no strides", lambda x, out: x.stride(0)),
    "transpose": ("by name", lambda x, out: read(x).T),
    "unsqueeze": ("by name", lambda x, out: read(x).unsqueeze(0)),
    "cast by method": (".to(wave.f32)", lambda x, out: read(x).float()),
    "cast of a memory": ("wave.read(x)", lambda x, out: x.to(f32)),
    "function as a method": ("wave.exp(x", lambda x, out: read(x).exp()),
    "assignment by mask": ("wave.where", lambda x, out: read(x).__setitem__(read(x) < 0, 0)),
    "axis": ("wave.sum(x, init=None, *, dim)", lambda x, out: wave.sum(read(x), axis=1)),
    "keepdim": ("'keepdim'", lambda x, out: wave.sum(read(x), dim=N, keepdim=True)),
    "dimension by position": ("*, dim)", lambda x, out: wave.sum(read(x), N)),
    "dimension by string": ("'N' is not a dimension", lambda x, out: wave.sum(read(x), dim="N")),
    "max of two": ("wave.maximum", lambda x, out: wave.max(read(x), 0)),
    "other": ("fill=0", lambda x, out: read(x, mask=wave.index(N) < 2, other=1)),
    "dot": ("wave.mma", lambda x, out: wave.dot(read(x), read(x))),
    "program id": ("or program ids", lambda x, out: wave.program_id(0)),
    "ones": ("Register[", lambda x, out: wave.ones((M, N), f32)),
    "misspelled function": ("`sigmoid`", lambda x, out: wave.sigmod(read(x))),
    "clamp without bounds": ("neither `min` nor `max`", lambda x, out: wave.clamp(read(x))),
    "float seed": ("a seed must be an integer", lambda x, out: wave.rand(read(x), (M, N))),
    "random numbers by shape": ("3 is not a dimension", lambda x, out: wave.randn(0, (3, 5))),
    "random numbers along no size": ("Q", lambda x, out: wave.rand(0, wave.symbols("Q"))),
    "another library's name": ("`asin`", lambda x, out: wave.arcsin(read(x))),
    "function that we lack": ("docs/reference.md", lambda x, out: wave.asinh(read(x))),
    "method with another meaning": ("x.dims", lambda x, out: read(x).dim()),
    "register of fixed size": ("wave.dim", lambda x, out: Register[M, 16, f32](0)),
    "register never filled": ("f32](0)", lambda x, out: wave.reduction(N, init_args=[Register[M, f32]])),
    "loop over a range": ("not a dimension", lambda x, out: wave.reduction(range(4))),
}


@pytest.mark.parametrize("name", IN_A_KERNEL)
def test_in_a_kernel(name, refused_in_a_kernel):
    message, mistake = IN_A_KERNEL[name]
    refused_in_a_kernel(mistake, message)


SLIPS = {"sqtr": "sqrt", "raed": "read", "Exp": "exp", "maxium": "maximum", "atomicadd": "atomic_add"}
SLIPS |= {"wherre": "where", "reducton": "reduction", "memory": "Memory", "log_2": "log2"}
OTHER_FUNCTIONS = """
    sort log1p exp10 log3 expm2 cot sec csc sinc erfc atanh cbrt rcbrt rsum cummax cummin cumprod argmin
    argmix argsort fmax fmod mm bmm mean scat span round_ atomic_sub atomic_nand atomic_umax f128 u16 u64
    randint signbit isneginf nansum logit tanhshrink
"""


def test_only_a_slip_of_the_fingers_gets_a_suggestion():
    assert {typed: meant_by(typed, wave.__all__) for typed in SLIPS} == SLIPS
    for name in OTHER_FUNCTIONS.split():
        assert meant_by(name, set(wave.__all__) - {name}) is None, name


@wave.kernel
def copy(x: Memory[M, N]):
    return read(x)


def assigned_not_written():
    @wave.kernel  # here
    def double(x: Memory[M, N], out: Memory[M, N]):
        out = 2 * read(x)  # noqa: F841

    double(X, X.clone())


def annotated_as_a_tensor():
    @wave.kernel  # here
    def double(x: torch.Tensor):
        return 2 * x


def one_symbol_not_unpacked():
    m = wave.symbols("M")
    Memory[m, N]  # here


AROUND_A_KERNEL = {
    "wave.write(value, out)": assigned_not_written,
    "Memory[M, N] for a tensor": annotated_as_a_tensor,
    '(M,) = wave.symbols("M")': one_symbol_not_unpacked,
    "'f32' is not a dimension": lambda: Memory[M, "f32"],
    "2*N is not a dimension": lambda: Memory[M, 2 * N],
    "chooses its own grid": lambda: copy[(4,)](X),
    "unexpected keyword argument 'BLOCK_M'": lambda: copy(X, BLOCK_M=64),
    "no option `num_warps`": lambda: copy.with_options(num_warps=4),
    "unknown target 'gpu'": lambda: copy.with_options(target="gpu"),
    "0 is not a symbol": lambda: wave.WorkgroupConstraint(0, 64),
    "is 64.0, which is no tile size": lambda: wave.TilingConstraint(N, 128 / 2),
    "outside a kernel": lambda: wave.exp(X),
}


@pytest.mark.parametrize("message", AROUND_A_KERNEL)
def test_around_a_kernel(message, blamed):
    with blamed(AROUND_A_KERNEL[message], message):
        AROUND_A_KERNEL[message]()


@pytest.mark.parametrize("error", [TypeError, TypeError("x must be half"), ValueError("values to unpack")])
def test_what_the_kernel_itself_raises_is_left_alone(error):
    @wave.kernel
    def picky(x: Memory[M, N]):
        raise error

    with pytest.raises((TypeError, ValueError)):
        picky(X)
