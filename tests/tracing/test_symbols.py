"""Wave's symbols guard comparisons by themselves, and sympy stays as it is."""

import copy
import pickle

import pytest
import sympy
import torch

import wave_dsl as wave

M, N = wave.symbols("M N")
HALF = N // 2


def in_a_kernel(function):
    @wave.kernel(target="interpret")
    def kernel(x: wave.Memory[M, N]):
        return function()

    return kernel(torch.empty(3, 10))


def test_sympys_classes_are_the_same_while_a_kernel_is_traced():
    def members():
        classes = sympy.Basic, sympy.Expr, sympy.Symbol, sympy.Rel, sympy.logic.boolalg.BooleanFunction
        return [dict(vars(cls)) for cls in classes]

    seen = []
    in_a_kernel(lambda: seen.extend(members()))
    assert seen == members()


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
