"""Follows a product's result through the elementwise ops and views that a kernel could take over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .... import i1
from ...common import working
from .formulas import FUNCTIONS, Step
from .ops import MOST_OPERANDS

aten, prims = torch.ops.aten, torch.ops.prims

VIEWS = (aten.reshape.default, aten.permute.default, aten.clone.default)
"""A copy counts, since it changes no value."""
_CONSTANTS = (aten.full.default, aten.scalar_tensor.default)
_LONGEST = 64  # steps
_POWERS = (2, 3)  # PyTorch multiplies these out too


def value_of(node: Node) -> Tensor:
    return node.meta["val"]


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Of sizes, without tying the graph to the answer."""
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b))


def source_of(view: Node) -> Node:
    source = view.args[0]
    assert isinstance(source, Node)
    return source


def axis_after(view: Node, axis: int) -> int | None:
    """Where the product's columns are in a view of it, if the other dimensions keep the rows' order."""
    before, after = value_of(source_of(view)), value_of(view)
    if view.target is aten.reshape.default:
        keeps_columns = axis == before.dim() - 1 and are_equal(before.shape[-1:], after.shape[-1:])
        return after.dim() - 1 if keeps_columns else None
    if view.target is aten.permute.default:
        order = [dim % after.dim() for dim in view.args[1]]  # type: ignore[operator, union-attr]
        rows = [dim for dim in order if dim != axis]
        return order.index(axis) if rows == sorted(rows) else None
    return axis


@dataclass
class Chain:
    """A formula whose value is that of `end`. Nothing else uses a value on the way there."""

    products: list[Node]
    end: Node
    steps: list[Step] = field(default_factory=list)
    operands: list[tuple[Node, int]] = field(default_factory=list)
    """Each with the axis of the columns, counted from the back, where the formula meets it."""
    views: tuple[Node, ...] = ()
    """Those that lead from the product's shape to that of `end`."""
    axis: int = 0

    def copy(self) -> "Chain":
        return replace(self, products=[*self.products], steps=[*self.steps], operands=[*self.operands])


Accepts = Callable[[Node, Node, int], bool]
"""Whether a kernel can read an operand of this op, which has the product's columns at this axis."""


def chains_from(
    product: Node, accepts: Accepts, partner: Callable[[Node, int], Node | None] = lambda *_: None
) -> Iterator[Chain]:
    """Ever longer ones. `partner` gives the second product, if an operand is one."""
    follower = _Follower(product, accepts, partner)
    yield follower.chain.copy()
    waiting = set(product.users)
    while waiting and follower.takes(node := min(waiting)):
        waiting.remove(node)
        if not waiting:
            yield follower.chain.copy()
        waiting |= node.users.keys()


class _Follower:
    def __init__(self, product: Node, accepts: Accepts, partner: Callable[[Node, int], Node | None]) -> None:
        self._accepts, self._partner = accepts, partner
        self._dtypes = {value_of(product).dtype, working(value_of(product).dtype)}
        self.chain = Chain([product], product, axis=value_of(product).dim() - 1)
        self._held = {product: (self._step("product", 0), self.chain.axis, self.chain.views)}

    def takes(self, node: Node) -> bool:
        value, chain = node.meta.get("val"), self.chain
        if not isinstance(value, Tensor) or value.dtype not in self._dtypes or len(chain.steps) > _LONGEST:
            return False
        held = [x for x in node.all_input_nodes if x in self._held]
        place, axis, views = self._held[held[0]]
        if node.target in VIEWS:
            if (moved := axis_after(node, axis)) is None:
                return False
            axis, views = moved, (*views, node)
        else:
            is_alike = all(
                self._held[x][1] == axis and are_equal(value_of(x).shape, value.shape) for x in held
            )
            if not is_alike or (made := self._elementwise(node, axis)) is None:
                return False
            place = made
        self._held[node] = place, axis, views
        chain.end, chain.axis, chain.views = node, axis, views
        return True

    def _elementwise(self, node: Node, axis: int) -> int | None:
        if node.kwargs or getattr(node.target, "namespace", None) not in ("aten", "prims"):
            return None
        if node.target is prims.convert_element_type.default:
            return self._rounded(self._held[source_of(node)][0], value_of(node).dtype)
        if node.target is aten.pow.Tensor_Scalar and node.args[1] in _POWERS:
            base = self._held[source_of(node)][0]
            square = self._step("mul", base, base)
            return square if node.args[1] == 2 else self._step("mul", square, base)
        name = str(node.target).split(".")[1]
        if name not in FUNCTIONS or len(node.args) != _ARITIES.get(name, 2):
            return None
        places = [self._place_of(x, node, axis) for x in node.args]
        return None if None in places else self._step(name, *places)

    def _place_of(self, argument: Any, user: Node, axis: int) -> int | None:
        if type(argument) in (int, float):
            return self._number(argument)
        if argument in self._held:
            return self._held[argument][0]
        if not isinstance(argument, Node) or not isinstance(value := argument.meta.get("val"), Tensor):
            return None
        is_condition = user.target is aten.where.self and argument is user.args[0]
        if value.dtype not in ({i1} if is_condition else self._dtypes):
            return None
        if argument.target in _CONSTANTS and isinstance(number := argument.args[-1], int | float):
            place = None if is_condition else self._number(number)
            return None if place is None else self._rounded(place, value.dtype)
        chain = self.chain
        may_be_product = len(chain.products) == 1 and are_equal(value.shape, value_of(user).shape)
        if may_be_product and (second := self._partner(argument, axis)):
            chain.products.append(second)
            return self._step("product", 1)
        if len(chain.operands) == MOST_OPERANDS or value.device != value_of(user).device:
            return None
        if not self._accepts(argument, user, axis):
            return None
        chain.operands.append((argument, axis - value_of(user).dim()))
        return self._step("operand", len(chain.operands) - 1)

    def _number(self, number: float) -> int | None:
        """A kernel refuses one that its dtype cannot hold."""
        largest = max(torch.finfo(dtype).max for dtype in self._dtypes if dtype.is_floating_point)
        return None if largest < abs(number) < inf else self._step("number", float(number))

    def _rounded(self, place: int, dtype: torch.dtype) -> int:
        return self._step("round", place, str(dtype).removeprefix("torch."))

    def _step(self, *step: object) -> int:
        self.chain.steps.append(step)
        return len(self.chain.steps) - 1


_ARITIES = {"where": 3, **dict.fromkeys(("neg", "erf", "exp", "sigmoid", "tanh", "relu"), 1)}
