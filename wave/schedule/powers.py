"""The nearest powers of two. A power is its own, and neither is less than 1."""


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)
