"""The error function."""

from __future__ import annotations

from ...ir.dtypes import f32, f64
from .exponential import exp2
from .expr import Expr, where
from .floats import at_most, copysign, polynomial

# erf(x) = x P(x^2) for |x| <= 1. Relative error: 1.2e-9 and 7.3e-18.
_NEAR_ZERO = {
    f32: (1.1283792, -0.37612626, 0.112835854, -0.026853813, 0.0051883277, -0.0008010196, 7.853869e-05),
    f64: (
        1.1283791670955126, -0.3761263890318352, 0.11283791670944185, -0.026866170643111476,
        0.005223977606118606, -0.0008548325929323106, 0.00012055293577205292, -1.4924712308519461e-05,
        1.644713165773747e-06, -1.620631445723539e-07, 1.3710983545615918e-08, -7.779474550316433e-10,
    ),
}  # fmt: skip

# erf(x) = 1 - 2^P(x - 1) from 1 to where it saturates. Relative error: 1.6e-8 and 3.1e-17.
_SATURATES = {f32: 4, f64: 6}
_TAIL = {
    f32: (-2.6684167, -3.8072135, -1.2165098, -0.059214734, 0.013050199, -0.0016694979),
    f64: (
        -2.6684166967815997, -3.8072253458535235, -1.2163466576907445, -0.05995998993911459,
        0.01447574899984943, -0.002853502943277399, 0.0003423532104361181, 3.799919681907021e-05,
        -3.9360676750204035e-05, 1.4122979485581714e-05, -3.249954653292511e-06, 4.258878909557649e-07,
        1.2602375570497389e-08, -2.034390869124104e-08, 4.689920888935043e-09, -5.317285838356062e-10,
        2.5543221717752984e-11,
    ),
}  # fmt: skip


def erf(x: Expr) -> Expr:
    size = at_most(abs(x), _SATURATES[x.dtype])
    near_zero = size * polynomial(size * size, _NEAR_ZERO[x.dtype])
    tail = 1 - exp2(polynomial(size - 1, _TAIL[x.dtype]))
    return copysign(where(size > 1, tail, near_zero), x)
