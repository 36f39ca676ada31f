"""Who holds which element of a tile."""

import itertools

from wave_dsl.ir.layout import Digit, Layout, Owner

COPY, LANE, ELEMENT = Owner.COPY, Owner.LANE, Owner.ELEMENT
PRODUCT = Layout.of({"M": [Digit(COPY, 6)], "N": [Digit(COPY, 2), Digit(ELEMENT, 8)]})
COALESCED = Layout.of({"N": [Digit(COPY, 2), Digit(LANE, 64), Digit(ELEMENT, 4)]})


def test_the_register_tile_of_a_product():
    assert str(PRODUCT) == "M:6copy, N:2copy*8element"
    assert (PRODUCT.extent("M"), PRODUCT.extent("N")) == (6, 16)
    assert (PRODUCT.vector_dim, PRODUCT.width) == ("N", 8)
    assert PRODUCT.position("N", {COPY: 1, ELEMENT: 3}) == 11
    assert list(PRODUCT.pieces()) == list(itertools.product(range(6), range(2)))


def test_a_coalesced_read_over_lanes():
    assert (COALESCED.extent("N"), COALESCED.among("N", LANE), COALESCED.width) == (512, 64, 4)
    assert COALESCED.position("N", {COPY: 1, LANE: 11}) == 300
    assert list(COALESCED.pieces()) == [(0,), (1,)]


def test_each_position_has_one_holder_when_an_owner_has_two_digits():
    layout = Layout.of({"M": [Digit(Owner.WAVE, 2), Digit(ELEMENT, 3), Digit(LANE, 2), Digit(ELEMENT, 4)]})
    holders = itertools.product(range(2), range(2), range(12))
    positions = [layout.position("M", dict(zip((Owner.WAVE, LANE, ELEMENT), holder))) for holder in holders]
    assert positions[:6] == [0, 1, 2, 3, 8, 9]
    assert sorted(positions) == list(range(48))


def test_digits_of_radix_one_make_no_difference():
    assert Layout.of({"M": [Digit(COPY, 6), Digit(LANE, 1), Digit(ELEMENT, 1)]}) == PRODUCT.select(["M"])


def test_a_selection_has_the_given_order_and_may_lose_the_vectors():
    assert PRODUCT.select(["N", "M"]).dims == ("N", "M")
    assert (PRODUCT.select(["M"]).vector_dim, PRODUCT.select(["M"]).width) == (None, 1)
    assert list(PRODUCT.select([]).pieces()) == [()]
