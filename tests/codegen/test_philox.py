"""Philox4x32-10 against the known answers that its authors publish with Random123."""

import numpy
import pytest
import torch

from wave_dsl.ops.philox import reference

# The counter's four words, the key's two, and the block's four.
KNOWN_ANSWERS = """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
"""
WORDS = numpy.array([int(word, 16) for word in KNOWN_ANSWERS.split()], numpy.uint32).reshape(3, 10)
LOW, HIGH, KEY = torch.from_numpy(WORDS[:, :6].copy().view(numpy.int64)).T
# First each group of four lanes wants one block, and then no two neighbours do.
ROWS, NUMBERS = torch.cat([torch.arange(48) // 4, torch.arange(48)]) % 3, torch.arange(96) % 4
OPERANDS = [KEY[ROWS], LOW[ROWS], HIGH[ROWS], NUMBERS]
EXPECTED = torch.from_numpy(WORDS[:, 6:].astype(numpy.int64))[ROWS, NUMBERS]


def test_the_interpreter_gives_the_published_words():
    assert torch.equal(reference(*OPERANDS), EXPECTED)


GPUS = [pytest.param(x, marks=pytest.mark.slow) for x in [("vulkan", 1), ("sim:gfx942", 4), ("sim:sm_80", 2)]]


@pytest.mark.parametrize("setup", [("host", 16), *GPUS], ids=str)
def test_compiled_code_gives_the_published_words(run, setup):
    assert torch.equal(run({"words": ("philox", OPERANDS)}, *setup)["words"], EXPECTED)
