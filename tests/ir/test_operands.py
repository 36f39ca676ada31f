"""Operands are read and replaced by name."""

import pytest

from wave_dsl.ir.core import NO_VALUE, Block, Buffer, Program
from wave_dsl.ir.dtypes import f32, i1, i64
from wave_dsl.ir.verifier import verify
from wave_dsl.ops.indexed import Indexing, Scatter
from wave_dsl.ops.leaves import constant, index
from wave_dsl.ops.memory import Write

VALUE, MASK, ROW, STEP = constant(1, f32), constant(True, i1), constant(3, i64), constant(2, i64)
OUT = Buffer("out", ("M",), f32)
SCATTER = Scatter(NO_VALUE, (VALUE, MASK, ROW, STEP), OUT, Indexing((("M",),), ("M",), (("M", "N"),)))


def test_a_subclass_adds_groups_to_its_bases_operands():
    assert (SCATTER.value, SCATTER.mask) == (VALUE, MASK)
    assert (SCATTER.positions, SCATTER.strides) == ({"M": ROW}, {("M", "N"): STEP})


def test_replacing_by_name_keeps_the_others_in_place():
    changed = SCATTER.replace(value=STEP, strides={}, indexing=SCATTER.indexing._replace(strides=()))
    assert changed.operands == (STEP, MASK, ROW) and changed.strides == {}
    assert SCATTER.operands == (VALUE, MASK, ROW, STEP)


def test_an_optional_operand_may_be_absent():
    assert index("M").first is None and index("M").replace(first=ROW).operands == (ROW,)


def test_a_name_that_the_op_lacks_is_our_fault():
    with pytest.raises(AssertionError, match="has no maks"):
        SCATTER.replace(maks=MASK)


def test_the_verifier_counts_operands():
    with pytest.raises(AssertionError, match="other operands than it declares"):
        verify(Program("bad", Block((VALUE, MASK, Write(NO_VALUE, (VALUE, MASK, MASK), OUT)))))
