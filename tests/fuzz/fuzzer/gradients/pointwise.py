"""Statements that work element by element, and values that are junk where a mask will leave them out."""

from ..operands import is_reducible
from ..values import spelled, union, without

_UNARY = [
    *("wave.abs({})", "-{}", "wave.tanh({})", "wave.sigmoid({})", "wave.erf({})", "wave.sin({})"),
    *("wave.cos({})", "wave.atan({})", "wave.exp(wave.sin({}))", "wave.exp2(-wave.abs({}))"),
    *("wave.expm1(wave.cos({}))", "wave.sinh(wave.sin({}))", "wave.cosh(wave.atan({}))"),
    *("wave.tan(wave.sin({}))", "wave.asin(wave.sin({}) * 0.75)", "wave.acos(wave.tanh({}) * 0.75)"),
    *("wave.log(wave.abs({}) + 1)", "wave.log2({0} * {0} + 1)", "wave.log10(wave.abs({}) + 0.5)"),
    *("wave.log1p({0} * {0})", "wave.sqrt({0} * {0} + 1)", "wave.rsqrt({0} * {0} + 1)"),
    *("wave.reciprocal(wave.abs({}) + 1)", "{} ** 2", "{} ** 3 * 0.25", "{0} ** 0 + {0} ** 1"),
    *("wave.abs({}) ** 2.5", "2 ** wave.sin({})", "({0} * {0} + 1) ** -0.5", "wave.maximum({}, 0)"),
    *("wave.minimum({}, 1)", "wave.clamp({}, -1, 1)", "wave.clamp({}, min=0)", "wave.clamp({}, max=1)"),
    *(
        "wave.floor({0}) * {0}",
        "wave.ceil({0}) + {0}",
        "wave.round({0}) - {0}",
        "wave.trunc({0} * 0.5) + {0}",
    ),
    *(
        "wave.sign({0}) * {0}",
        "{} % 1.5",
        "{0} // 1.5 + {0}",
        "wave.detach({0}) * {0}",
        "{} * 0.5 + 1",
        "{} / 3",
    ),
]
_BINARY = [
    *("{a} * {b}", "{a} + {b}", "{a} - {b}") * 4,
    *("wave.maximum({a}, {b})", "wave.minimum({a}, {b})") * 2,
    *("{a} / ({b} * {b} + 1)", "wave.atan2({a}, wave.abs({b}) + 1)", "wave.atan2({a} * {a} + 1, {b})"),
    *("(wave.abs({a}) + 0.5) ** wave.sin({b})", "wave.abs({a}) ** (wave.sin({b}) + 3)"),
    *("{a} % (wave.abs({b}) + 1.5)", "wave.fma({a}, {b}, {a})", "wave.fma({a}, {a}, {b})"),
    *("wave.clamp({a}, min={b})", "wave.clamp({a}, max={b})", "wave.clamp({a}, {b}, 1)"),
    *("wave.clamp({a}, -{b}, {b})", "{a} * wave.detach({b}) + {b}", "{a} * ({b} > 0)"),
    "wave.where({a} < {b}, {a}, {b} * 2)",
]
_KINKS = [
    *(
        "wave.maximum({a}, {b})",
        "wave.minimum({a}, {b})",
        "wave.abs({a} - {b})",
        "wave.abs({a}) ** ({b} + 4)",
    ),
    *("wave.clamp({a}, {b}, 1)", "wave.clamp({a}, -1, {b})", "wave.atan2({a}, {b} + 3)", "{a} % ({b} + 3)"),
]
# The function, and where it has a finite derivative.
_PARTIAL = [
    ("wave.log({})", "{} > 0.25"),
    ("wave.sqrt({})", "{} > 0.25"),
    ("wave.rsqrt({})", "{} > 0.25"),
    ("{} ** 0.5", "{} > 0.25"),
    ("1 / {}", "wave.abs({}) > 0.25"),
    ("wave.sin({0}) / {0}", "wave.abs({}) > 0.25"),
    ("wave.acos({})", "wave.abs({}) < 0.75"),
]


def unary(draft, x):
    x = x if x.text.isalnum() else draft.named(x)
    if draft.narrow != draft.wide and draft.chance(20):
        narrowed = draft.choose(_UNARY).format(f"{x}.to(wave.{draft.narrow})")
        return x.but(f"({narrowed}).to(wave.{draft.wide})")
    return x.but(f"({draft.choose(_UNARY).format(x)})")


def binary(draft, a, b):
    a, b = (b, a) if draft.chance(50) else (a, b)
    return draft.value(f"({draft.choose(_BINARY).format(a=a, b=b)})", a.dims, b.dims)


def function(draft):
    draft.keep(unary(draft, draft.operand()))


def arithmetic(draft):
    a = draft.operand()
    draft.keep(binary(draft, a, draft.operand(beside=a.dims)))


def kink(draft):
    """Of whole numbers, which meet it often."""
    if not draft.is_full and draft.fits(dims := draft.dims(within=draft.present, most=2)):
        a, b = (draft.loaded(draft.leaf(x, fractions=0)) for x in (dims, draft.some(dims, 0, 2)))
        draft.keep(a.but(f"({draft.choose(_KINKS).format(a=a, b=b)})"))


def choice(draft):
    a = draft.operand()
    b = draft.operand(beside=a.dims) if draft.chance(60) else draft.value(str(draft.integer(0, 1)))
    chooser = draft.condition(beside=union(a.dims, b.dims))
    draft.keep(draft.value(f"wave.where({chooser}, {a}, {b})", chooser.dims, a.dims, b.dims))


def dropout(draft):
    x = draft.operand()
    if x.dims:
        draft.keep(
            x.but(f"wave.where(wave.rand({draft.integer(0, 9)}, {spelled(x.dims)}) < 0.75, {x} * 2, 0)")
        )


def within_its_domain(draft):
    x, (text, domain) = draft.named(draft.operand()), draft.choose(_PARTIAL)
    inside = domain.format(x)
    argument = draft.named(x.but(f"{x} if junk else wave.where({inside}, {x}, 0.5)"))
    draft.keep(x.but(f"wave.where({inside}, {text.format(argument)}, {draft.choose([0, x])})"))


def masked_junk(draft):
    live = draft.named(draft.condition())
    x = junk_outside(draft, live, draft.present)
    other = draft.operand(beside=union(x.dims, live.dims)) if draft.chance(30) else draft.value("0")
    text = f"wave.where({live}, {x}, {other})" if draft.chance(70) else f"wave.where(~{live}, {other}, {x})"
    draft.keep(draft.value(text, live.dims, x.dims, other.dims))


def junk_outside(draft, live, within, having=()):
    """A few steps of computation on operands that are junk wherever `live` would never let them count."""
    x = spoiled(draft, draft.operand(having, union(within, live.dims), live.dims), live)
    for _ in range(draft.integer(1, 3)):
        kind, taken = draft.choose(["binary", "unary", "product", "binary", "sum"]), union(x.dims, live.dims)
        free = [
            dim for dim in without(x.dims, union(live.dims, having, draft.rows())) if dim not in draft.looped
        ]
        dims = draft.some(free, 1, 1) if kind in ("product", "sum") else ()
        if kind == "unary":
            x = unary(draft, x)
        elif kind == "sum" and dims and is_reducible(draft, dims):
            x = draft.value(f"wave.{draft.choose(['sum', 'max'])}({x}, dim={dims[0]})", without(x.dims, dims))
        else:
            other = draft.operand(dims, union(within, live.dims), taken)
            other = spoiled(draft, other, live) if draft.chance(60) else other
            product = f"wave.mma({x}, {other}, dim={spelled(dims)})"
            x = (
                draft.value(product, without(union(x.dims, other.dims), dims))
                if dims
                else binary(draft, x, other)
            )
        draft.serial.update(dims)
        x = draft.named(x)
    return x


def spoiled(draft, x, live):
    """`x` with junk in the elements that meet no true element of `live`."""
    lacking = without(live.dims, union(x.dims, draft.looped, draft.rows()))
    if lacking and draft.chance(80):
        draft.serial.update(lacking)
        live = draft.value(f"wave.sum({live}, dim={spelled(lacking)}) > 0", without(live.dims, lacking))
    return draft.named(
        draft.value(f"{x} + wave.where({live}, 0, junk).to(wave.{draft.wide})", x.dims, live.dims)
    )
