"""Wave's symbols guard comparisons by themselves, and so do sympy's own where a kernel uses them."""

import copy
import operator
import pickle

import pytest
import sympy
import torch

import wave_dsl as wave
from wave_dsl.tracing.interpreter import Interpreter

M, N = wave.symbols("M N")
HALF, LONGER, PLAIN = N // 2, sympy.Max(M, N), sympy.Symbol("N")


def in_a_kernel(function, target="interpret"):
    @wave.kernel(target=target)
    def kernel(x: wave.Memory[M, N]):
        return function()

    return kernel(torch.empty(3, 10))


def members():
    classes = sympy.Basic, sympy.Expr, sympy.Symbol, sympy.Rel, sympy.logic.boolalg.BooleanFunction
    return [dict(vars(cls)) for cls in classes]


def test_sympy_is_left_alone_for_a_kernel_that_does_not_use_it(monkeypatch):
    before, during, execute = members(), [], Interpreter.execute
    monkeypatch.setattr(
        Interpreter, "execute", lambda *arguments: [during.append(members()), execute(*arguments)]
    )
    assert in_a_kernel(lambda: wave.where(N == 10, 1, 0)) == 1
    assert during and all(seen == before for seen in during)


def imports_sympy():
    import sympy as imported

    return wave.where(imported.Max(M, N) == 10, 1, 0)


@pytest.mark.parametrize("target", ["interpret", "cpu"])
@pytest.mark.parametrize(
    "function",
    [
        lambda: wave.where(sympy.Max(M, N) == 10, 1, 0),
        lambda: wave.where(LONGER != 10, 0, 1),
        lambda: wave.where(PLAIN == 10, 1, 0),
        lambda: wave.where(sympy.Eq(N, 10) == (M > 2), 1, 0),
        lambda: wave.where((M * N).subs(M, 2) == 20, 1, 0),
        imports_sympy,
    ],
)
def test_sympys_own_expressions_compare_sizes_too(function, target):
    before = members()
    assert in_a_kernel(function, target) == 1
    assert members() == before


def test_sympys_own_expressions_have_no_truth_value():
    with pytest.raises(wave.WaveError, match="a size is symbolic"):
        in_a_kernel(lambda: 1 if sympy.Mod(N, 2) else 2)


@pytest.mark.parametrize("compare", [operator.gt, operator.le, operator.eq, operator.ne])
@pytest.mark.parametrize("size,value", [(M, 3), (HALF, 5)], ids=str)
def test_a_size_may_stand_to_the_left_of_a_register(compare, size, value):
    assert torch.equal(
        in_a_kernel(lambda: compare(size, wave.index(N))), compare(torch.tensor(value), torch.arange(10))
    )


def test_an_expression_from_outside_the_kernel_is_guarded_too():
    assert in_a_kernel(lambda: wave.where(HALF == 5, 1, 0)) == 1
    with pytest.raises(wave.WaveError, match="a size is symbolic"):
        in_a_kernel(lambda: 1 if HALF else 2)


def test_outside_a_kernel_they_are_sympys():
    assert isinstance(N, sympy.Symbol) and wave.symbols("N") == (N,) and M != N and N and HALF
    assert sympy.floor(N / 2) == HALF != 5 and HALF.subs({N: 9}) == 4 and str(HALF) == "floor(N/2)"
    assert sympy.Max(M, N + 1).subs({M: 2, N: 3}) == 4 and {HALF: 1}[N // 2] and divmod(N, 2)[0] == HALF
    assert sympy.expand((N + 1) * (N - 1)) == N**2 - 1 and N + 0 is N
    assert pickle.loads(pickle.dumps((N, HALF))) == copy.deepcopy((N, HALF)) == (N, HALF)


@pytest.mark.parametrize("target", ["interpret", "cpu"])
def test_sympys_own_expression_may_be_a_constexpr(target):
    @wave.kernel(target=target)
    def kernel(x: wave.Memory[M, N], size: wave.constexpr, sizes: wave.constexpr):
        return wave.where((sizes[0] if size is None else size) == 10, 1, 0)

    assert kernel(torch.empty(3, 10), LONGER, ()) == kernel(torch.empty(3, 10), None, (LONGER,)) == 1
