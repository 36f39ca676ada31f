"""Generates formulas like attention's, with masks, and compares a target with the interpreter.

python -P tests/fuzz/masked_softmaxes.py TARGET FIRST_SEED COUNT
"""

import math
import random
import sys

import torch

import wave_dsl as wave

B, M, N, D, E = wave.symbols("B M N D E")
NAMES = {**vars(wave), "B": B, "M": M, "N": N, "D": D, "E": E, "inf": math.inf, "abs": abs}

HEAD = """def formula(
    q: Memory[B, M, D], k: Memory[B, N, D], v: Memory[B, N, E], bias: Memory[M, N], row: Memory[B, M],
    lengths: Memory[B], marks: Memory[M], ids: Memory[N], a: int, c: int, scale: float,
):
    q, k, v, bias, row, lengths, marks, ids = map(read, (q, k, v, bias, row, lengths, marks, ids))
    i, j = index(M), index(N)
"""
MOVING = [
    *["j"] * 4, "j + a", "j - i", "i - j", "i + a - j", "abs(i - j)", "abs(j - a)", "-j", "2 * j", "j // 16",
    "j // c", "(j + 3) // 7 - i // 7", "j * c", "j * -2", "j.to(i32)", "j % 50",
    "lengths - j", "ids", "i", "N - j",
]  # fmt: skip
LIMITS = [
    "i",
    "i",
    "i + N - M",
    "a",
    "i - a",
    "40",
    "lengths",
    "marks",
    "i // 16",
    "i // c",
    "-i",
    "0",
    "N // 2",
]
MASKINGS = ["where({0}, {1}, {2})", "where(~({0}), {2}, {1})"]
SHIFTS = [
    *["m"] * 4, "where(m == -inf, 0, m)", "maximum(m, -1e30)", "maximum(m, row)", "where(isinf(m), 0, m)",
    "m + log(sum(exp(s - m), dim=N))", "m - 2",
]  # fmt: skip
WEIGHTS = [
    *["exp(s - shift)"] * 4, "exp2(s - shift)", "exp((s - shift) / 3)", "exp(s * 0.5 - shift * 0.5)",
    "exp((s - shift) * scale)", "where(mask, exp(s - shift), 0)", "where(mask, exp(plain - shift), 0)",
    "where(mask, sigmoid(plain), 0)", "where(shift == -inf, 0, exp(s - shift))",
]  # fmt: skip
SHARES = [
    "w", "w", "w / total", "w * (1 / total)", "w / where(total == 0, 1, total)", "-w * row", "w * w",
    "where(ids > 9, w, 0) / total", "where(ids > marks, w / total, 0)",
    "where(total > 0, w / total, 0)", "where(mask, w / total, 0)",
    "where(rand(7, (M, N)) > 0.3, w / total / scale, 0)",
]  # fmt: skip
RESULTS = [
    "mma(p.to(v.dtype), v, dim=N)", "mma(p.to(v.dtype), v, dim=N) / total", "sum(p * j, dim=N)", "total", "m",
    "sum(p, dim=(M, N))", "mma(p.to(q.dtype), q, dim=M)", "argmax(s, dim=N)",
    "mma(p.to(v.dtype), v, dim=(B, N))", "min(where(mask, plain, inf), dim=N)",
    "sum((plain - sum(plain, dim=N) / N) ** 2, dim=N)", "sum(where(s == m, 1, 0), dim=N)",
]  # fmt: skip


def condition(rng, depth):
    if depth and rng.random() < 0.5:
        return f"({condition(rng, depth - 1)}) {rng.choice('&&|')} ({condition(rng, depth - 1)})"
    sides = [rng.choice(MOVING), rng.choice(LIMITS)]
    rng.shuffle(sides)
    return f" {rng.choice(['<', '<=', '>', '>='] * 3 + ['==', '!='])} ".join(sides)


def source(rng):
    """The function, and whether what it masks may hold anything."""
    lines = [f"plain = mma(q, k, dim=D) * {rng.choice(['0.25', 'scale', 'D**-0.5'])} + bias"]
    lines += ["plain = plain.to(q.dtype)"] * (rng.random() < 0.2)
    lines += [f"mask = {condition(rng, 2)}", f"s = {rng.choice(MASKINGS).format('mask', 'plain', '-inf')}"]
    more = rng.choice([
        *["s"] * 4, "s * 0.5", "s * scale", "s + row", "plain", "plain + where(mask, 0, -inf)",
        rng.choice(MASKINGS).format(condition(rng, 0), "s", "-inf"),
    ])  # fmt: skip
    lines += [
        f"s = {more}",
        "m = max(s, dim=N)",
        f"shift = {rng.choice(SHIFTS)}",
        f"w = {rng.choice(WEIGHTS)}",
    ]
    lines += ["total = sum(w, dim=N)", f"p = {rng.choice(SHARES)}"]
    lines += [f"return {', '.join(rng.sample(RESULTS, rng.choice([1, 1, 2, 3])))},"]
    return HEAD + "".join(f"    {line}\n" for line in lines), "+ where" not in more


def arguments(rng, has_nan):
    dtype = rng.choice([torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16])
    b, m, n = rng.choice([1, 2]), rng.choice([1, 5, 37, 140]), rng.choice([40, 129, 200, 256, 333, 700])
    # Small whole numbers make every product exact, so that ties are the same on both sides.
    q, k, v = (torch.randint(-2, 3, (b, length, 16)).to(dtype) for length in (m, n, n))
    bias, row = torch.randint(-8, 8, (m, n)).to(dtype) / 4, torch.rand(b, m).to(dtype)
    for _ in range(rng.choice([0, 0, 3])):
        bias[rng.randrange(m), : rng.choice([70, 150, n])] = -math.inf
        if has_nan:
            bias[rng.randrange(m), rng.randrange(n)] = math.nan
    positions = (torch.randint(-5, n + 20, (size,)) for size in (b, m, n))
    integers = [x.to(rng.choice([torch.int32, torch.int64])) for x in positions]
    a = rng.choice([0, 3, 50, 50, 150, -20, 2**63 - 1, 2**63 - 100, -(2**63), 2**50])
    scale = rng.choice([0.5, 0.5, 0.25, -0.25])
    return q, k, v, bias, row, *integers, a, rng.choice([1, 8, 64, 64, -8, 2**62]), scale


def case(seed):
    rng, names = random.Random(seed), dict(NAMES)
    torch.manual_seed(seed)
    text, has_nan = source(rng)
    exec(text, names)
    kernel = wave.kernel(names["formula"], dynamic=[M, N] if rng.random() < 0.3 else [])
    return text, kernel, arguments(rng, has_nan)


def compare(results, text, kernel, given):
    tolerance = {torch.float16: 1e-2, torch.bfloat16: 6e-2}.get(given[0].dtype, 1e-4)
    for got, want in zip(results, kernel.with_options(target="interpret")(*given), strict=True):
        if any(
            x in text for x in ("rand", "(ids > ", "dim=M", "(B, N)")
        ):  # NaN may come from masked positions alone
            got = torch.where(want.isnan(), want, got)
        largest = want.double().nan_to_num(0, 0, 0).abs().max().item() * want.is_floating_point()
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance * largest + 1e-6, equal_nan=True)


def check(seed, target):
    text, kernel, given = case(seed)
    try:
        compare(kernel.with_options(target=target)(*given), text, kernel, given)
    except Exception as error:
        error.add_note(f"Seed {seed}: {given[0].dtype}, {[*given[3].shape]}, {given[-3:]}\n{text}")
        raise


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    for seed in range(first, first + count):
        check(seed, sys.argv[1])
    print(f"{count} formulas agree with the interpreter")
