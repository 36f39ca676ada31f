"""Statements that work element by element."""

import math

from .operands import (
    clamped,
    condition,
    converted,
    factors,
    number,
    operand,
    product_error,
    real,
    small,
)
from .values import FLOATS, INTEGERS, STORAGE, Value, Wild, capacity, rounded, spelled, union, without

# On arguments of size 4 at most: the spelling, the greatest result and the steepest slope.
_FUNCTIONS = [
    ("wave.exp({} * 0.5)", 8, 4),
    ("wave.exp2({})", 16, 12),
    ("wave.tanh({})", 1, 1),
    ("wave.erf({})", 1, 2),
    ("wave.sigmoid({})", 1, 1),
    ("wave.sin({})", 1, 1),
    ("wave.cos({})", 1, 1),
    ("wave.expm1({} * 0.5)", 8, 4),
    ("wave.sinh({} * 0.5)", 4, 2),
    ("wave.cosh({} * 0.5)", 4, 2),
    ("wave.tan({} * 0.25)", 2, 1),
    ("wave.asin({} * 0.125)", 1, 1),
    ("wave.acos({} * 0.125)", 3, 1),
    ("wave.atan({})", 2, 1),
    ("wave.atan2(2, {})", 3, 1),
    ("wave.clamp({}, -1, 2.5)", 3, 1),
    ("wave.log1p(wave.abs({}))", 2, 1),
    ("wave.log10(wave.abs({}) + 1)", 1, 1),
    ("wave.log(wave.abs({}) + 1)", 2, 1),
    ("wave.log2(wave.abs({}) + 1)", 3, 2),
    ("wave.sqrt(wave.abs({}) + 1)", 3, 1),
    ("wave.rsqrt(wave.abs({}) + 1)", 1, 1),
    ("wave.reciprocal(wave.abs({}) + 1)", 1, 1),
    ("(wave.abs({}) + 1) ** 1.5", 12, 4),
    ("{} / 3", 2, 1),
]
_OF_INTEGERS = [
    *("{a} & {b}", "{a} | {b}", "{a} ^ {b}", "~{a} + {b}", "{a} << ({b} & 7)", "{a} >> ({b} & 7)"),
    *("{a} // ({b} | 1)", "{a} % ({b} | 1)", "{a} // 3 + {b}", "{a} ** ({b} & 3)"),
]
_OF_WHOLE_NUMBERS = [
    "-{}",
    "wave.abs({})",
    "wave.floor({} * 0.5)",
    "wave.ceil({} * 0.25)",
    "{} // 3",
    "{} % 3",
]


def pair(draft, exact=False):
    """Two numbers of one dtype. Sometimes the second is a scalar, or is left to be promoted."""
    a = number(draft, operand(draft, exact=exact))
    if draft.chance(20):
        return a, scalar(draft, a)
    b = operand(draft, beside=a.dims, exact=exact or not a.is_float)
    wider = converted(draft, b, a.dtype)
    is_promoted = a.dims and not b.is_float and (a.is_float or a.dtype == "i64") and b.size <= 8
    return a, wider.but(b.text) if is_promoted and draft.chance(50) else wider


def scalar(draft, like):
    value, kind = draft.integer(1, 4), draft.choose(["literal", "argument", "typed", "size"])
    text = {
        "literal": lambda: str(value),
        "argument": lambda: draft.parameter("float" if like.is_float else "int", value),
        "typed": lambda: draft.parameter(f"wave.{like.dtype}", value),
        "size": lambda: f"({draft.choose(draft.sizes)} % 5)",
    }[kind]()
    return Value(text, (), like.dtype, 4)


def arithmetic(draft):
    (a, b), function = pair(draft), draft.choose(["+", "-", "*", "*", "maximum", "minimum"])
    if function == "*":
        a, b = factors(draft, a, b, 1, a.dtype)
        size, error = a.size * b.size, product_error(a, b)
    elif function in "+-":
        if a.is_float and a.size + b.size > capacity(a.dtype):
            a, b = small(draft, a), small(draft, b)
        size, error = a.size + b.size, a.error + b.error
    else:
        size, error = max(a.size, b.size), max(a.error, b.error)
    text = f"wave.{function}({a}, {b})" if function.isalpha() else f"{a} {function} {b}"
    draft.keep(rounded(Value(text, union(a.dims, b.dims), a.dtype, size, error, max(a.wild, b.wild))))


def choice(draft):
    a, b = pair(draft)
    chooser = condition(draft, beside=union(a.dims, b.dims))
    if a.is_float and draft.has_specials and draft.chance(20):
        b = Value("float('-inf')", (), a.dtype, 0, 0, Wild.INFINITE)
    facts = max(a.size, b.size), max(a.error, b.error), max(a.wild, b.wild)
    draft.keep(
        Value(f"wave.where({chooser}, {a}, {b})", union(chooser.dims, a.dims, b.dims), a.dtype, *facts)
    )


def comparison(draft):
    a, b = pair(draft, exact=True)
    dims, text = union(a.dims, b.dims), f"({a} {draft.choose(['<', '<=', '>', '>=', '==', '!='])} {b})"
    if draft.chance(40):
        other = condition(draft, beside=dims)
        dims, text = union(dims, other.dims), f"~{text} {draft.choose('&|^')} {other}"
    draft.keep(Value(text, dims, "i1", 1))


def of_integers(draft):
    dtype = draft.choose(INTEGERS)
    a = converted(draft, operand(draft, exact=True, dtype=dtype), dtype)
    b = converted(draft, operand(draft, beside=a.dims, exact=True, dtype=dtype), dtype)
    dims, text = union(a.dims, b.dims), draft.choose(_OF_INTEGERS).format(a=a, b=b)
    twins = {"i8": "u8", "u8": "i8", "i32": "u32", "u32": "i32"}
    if dtype in twins and draft.chance(20):
        dtype, text = twins[dtype], f"wave.bitcast({text}, wave.{twins[dtype]})"
    elif draft.chance(10):
        dtype, text = "i8", f"wave.rescale({text}, 77, {draft.integer(0, 9)}, 3)"
    draft.keep(Value(text, dims, dtype, capacity(dtype)))


def of_whole_numbers(draft):
    x = real(draft, operand(draft, exact=True))
    x = small(draft, x) if x.size > min(capacity(x.dtype), 1 << 20) else x
    draft.keep(x.but(draft.choose(_OF_WHOLE_NUMBERS).format(x), size=max(x.size, 3)))


def function(draft):
    x = small(draft, real(draft, operand(draft)))
    x = clamped(x, 4) if x.size > 4 or x.wild == Wild.INFINITE else x
    text, size, slope = draft.choose(_FUNCTIONS)
    # Its argument is rounded on the way, and on a GPU the function itself is off by some units.
    error = slope * rounded(x.but("", size=5, error=x.error or math.ulp(0))).error
    draft.keep(rounded(x.but(text.format(x), size=size, error=error), roundings=16))


def quotient(draft):
    a = real(draft, operand(draft))
    b = clamped(converted(draft, operand(draft, beside=a.dims, exact=True), a.dtype), 8)
    value = Value(
        f"{a} / (wave.abs({b}) + 1)", union(a.dims, b.dims), a.dtype, a.size, 0, max(a.wild, b.wild)
    )
    draft.keep(rounded(value.but(value.text, error=a.error or math.ulp(0)), roundings=4))


def random_numbers(draft):
    """Those of `rand` are the same in every bit, so a whole number made of one is exact."""
    seed = converted(draft, operand(draft, exact=True), "i64")
    seed = seed if draft.chance(40) else scalar(draft, seed)
    dims = draft.some(without(operand(draft, beside=seed.dims).dims, seed.dims), 1, 3)
    if dims:
        text = f"wave.floor(wave.rand({seed}, {spelled(dims)}) * 8)"
        draft.keep(Value(text, union(seed.dims, dims), "f32", 8))


def conversion(draft):
    x = operand(draft)
    if x.is_float and not x.error and x.size <= 1 << 24 and draft.chance(40):
        # An exact value rounds alike everywhere, and a whole number stays one.
        narrow = draft.choose([*STORAGE, "f16", "bf16"])
        wild = Wild.INFINITE if x.size > 240 else x.wild
        draft.keep(x.but(f"{x}.to(wave.{narrow}).to(wave.f32)", dtype="f32", size=1.25 * x.size, wild=wild))
    else:
        draft.keep(converted(draft, x, draft.choose(FLOATS if x.error else [*FLOATS, *INTEGERS, "i1"])))


def rearrangement(draft):
    """Splits or merges P, or else permutes."""
    parts = draft.some(draft.merged, 2, 2)
    old, new = draft.choose([(("P",), parts), (parts, ("P",))])
    if parts and set(old).isdisjoint(draft.looped + draft.rows()) and draft.fits(old, new):
        x = operand(draft, old, without(draft.sizes, new), beside=new)
        call = f"split({x}, P, {spelled(parts)})" if "P" in old else f"merge({x}, {spelled(parts)}, P)"
        draft.keep(x.but(f"wave.{call}", dims=union(without(x.dims, old), new)))
    else:
        x = operand(draft)
        draft.keep(x.but(f"wave.permute({x}, {spelled(draft.some(x.dims, 5, 5))})"))
