"""The pass that Inductor runs on each graph, forward or backward."""

from collections.abc import Iterable
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from . import ops
from .chains import VIEWS, Chain, are_equal, aten, axis_after, chains_from, prims, source_of, value_of
from .formulas import as_text

_PRODUCTS = (ops.linear, ops.fused_linear)


def fuse(graph: Graph) -> None:
    for node in [x for x in graph.nodes if x.target in (ops.linear, ops.matmul)]:
        # One with no users has become part of an earlier one.
        if node.users and not are_equal([value_of(node).numel()], [0]):
            (_fuse_linear if node.target is ops.linear else _fuse_attention)(node)


def _fuse_linear(product: Node) -> None:
    def accepts(operand: Node, user: Node, axis: int) -> bool:
        return _is_row(operand, axis - value_of(user).dim(), value_of(user).shape[axis]) or are_equal(
            value_of(operand).shape, value_of(user).shape
        )

    def partner(operand: Node, axis: int) -> Node | None:
        """The other half of a gated layer."""
        second, views = _product_behind(operand, axis)
        if (
            second is None
            or second.target is not ops.linear
            or any(len(x.users) > 1 for x in (second, *views))
        ):
            return None
        inputs = [source_of(x) for x in (product, second)]
        inputs = [source_of(x) if x.target is aten.reshape.default else x for x in inputs]
        is_alike = are_equal(*(value_of(x.args[1]).shape for x in (product, second)))  # type: ignore[arg-type]
        return second if inputs[0] is inputs[1] and is_alike else None

    *_, chain = filter(_can_end, chains_from(product, accepts, partner))
    input = _product_behind(source_of(product), 1)[0] or source_of(product)
    if chain.end is product:
        return _set_input(product, input)
    with product.graph.inserting_before(chain.end):
        operands = [_as_rows(x, axis, input, value_of(product).shape[1]) for x, axis in chain.operands]
        layers = [x for each in chain.products for x in each.args[1:]]
        arguments = (
            as_text(chain.steps),
            value_of(chain.end).dtype,
            input,
            *[*layers, None, None][:4],
            operands,
        )
        _replace(chain, _call(product.graph, ops.fused_linear, *arguments))


def _can_end(chain: Chain) -> bool:
    """Whether the strides of its end can be had from the product's, as they are or by a plain copy."""
    result, end = value_of(chain.products[0]), value_of(chain.end)
    for view in chain.views:
        if view.target is not aten.clone.default:
            result = view.target(result, *map_arg(view.args[1:], value_of))  # type: ignore[operator]
    is_laid_out = end.is_contiguous() or are_equal(result.stride(), end.stride())
    return is_laid_out and chain.end.target not in VIEWS and _can_wait(chain.products[0], chain.end)


def _can_wait(product: Node, until: Node) -> bool:
    """A fused product runs later than it did, so nothing in between may write to its factors."""
    while product is not until and not product.is_impure(impure_random=False):
        product = product.next
    return product is until


def _set_input(product: Node, input: Node) -> None:
    before = source_of(product)
    product.update_arg(0, input)
    product.meta.pop("eager_input_vals", None)  # Inductor would restore the old input's strides
    _erase_unused([before])


def _is_row(operand: Node, axis: int, columns: Any) -> bool:
    """Whether it varies along the columns alone. `axis` counts from the back."""
    shape = value_of(operand).shape
    return are_equal(shape, [*[1] * (len(shape) + axis), columns, *[1] * (-1 - axis)])


def _product_behind(node: Node, axis: int) -> tuple[Node | None, list[Node]]:
    """The product of which `node` is a view with the columns at `axis`, and the views in between."""
    views = []
    while node.target in VIEWS:
        views.append(node)
        node = source_of(node)
    place: int | None = 1 if node.target in _PRODUCTS else None
    for view in reversed(views):
        place = None if place is None else axis_after(view, place)
    return (node if place == axis else None), views


def _as_rows(operand: Node, axis: int, input: Node, columns: Any) -> Node:
    """An operand in the shape of the product of `input`."""
    graph, rank = operand.graph, value_of(operand).dim()
    if _is_row(operand, axis, columns):
        rows = value_of(input).shape[0]
        count = rows if isinstance(rows, int) else _call(graph, aten.sym_size.int, input, 0)
        return _call(
            graph, aten.expand.default, _call(graph, aten.reshape.default, operand, [1, -1]), [count, -1]
        )
    if product := _product_behind(operand, rank + axis)[0]:
        return product
    order = sorted(range(rank), key=lambda dim: dim == rank + axis)
    moved = _call(graph, aten.permute.default, operand, order)
    if not value_of(moved).is_contiguous():
        moved = _contiguous(moved)
    width = columns if isinstance(columns, int) else _call(graph, aten.sym_size.int, moved, rank - 1)
    return _call(graph, aten.reshape.default, moved, [-1, width])


def _replace(chain: Chain, rows: Node) -> None:
    graph, end, result = rows.graph, chain.end, rows
    for view in chain.views:
        if view.target is not aten.clone.default:
            result = _call(graph, view.target, result, *view.args[1:])
    if not are_equal(value_of(result).stride(), value_of(end).stride()):
        for user in [*end.users]:
            if user.target is aten.convolution.default and value_of(user).is_contiguous():
                # It takes any layout, and hands that on. The copy after it costs nothing, unlike one before.
                user.replace_input_with(end, result)
                with graph.inserting_after(user):
                    copy = _contiguous(user)
                user.replace_all_uses_with(copy, partial(is_not, copy))
        result = _contiguous(result)  # other users may count on the old strides
    end.replace_all_uses_with(result)
    _erase_unused([end])


def _fuse_attention(scores: Node) -> None:
    shape = value_of(scores).shape

    def accepts(operand: Node, user: Node, axis: int) -> bool:
        is_as_made = axis == len(shape) - 1 and are_equal(value_of(user).shape, shape)
        return is_as_made and are_equal(value_of(operand).shape[-1:], shape[-1:])

    *_, chain = chains_from(scores, accepts)
    weights = _sole_user(chain.end)
    if weights is None or weights.target is not ops.softmax or chain.axis != value_of(chain.end).dim() - 1:
        return
    if value_of(weights).dtype.itemsize < value_of(chain.end).dtype.itemsize:
        return  # the scores would be rounded first
    while (user := _sole_user(weights)) and _keeps_weights(user, value_of(scores).dtype):
        weights = user
    if (
        user is None
        or user.target is not ops.matmul
        or user.args[0] is not weights
        or user.args[1] is weights
    ):
        return
    factors: list[Any] = [*scores.args, user.args[1]]
    is_alike = {value_of(x).dtype for x in (*factors, weights)} == {value_of(scores).dtype}
    if (
        is_alike
        and _can_wait(scores, user)
        and min(value_of(x).dim() for x in factors) >= 2
        and are_equal(value_of(weights).shape, shape)
    ):
        with scores.graph.inserting_before(user):
            operands = [x for x, _ in chain.operands]
            user.replace_all_uses_with(
                _call(scores.graph, ops.fused_attention, as_text(chain.steps), *factors, operands)
            )
        _erase_unused([user])


def _keeps_weights(node: Node, dtype: torch.dtype) -> bool:
    if node.target is prims.convert_element_type.default:
        return value_of(node).dtype == dtype and dtype.is_floating_point
    return node.target in (aten.clone.default, aten.reshape.default)


def _contiguous(node: Node) -> Node:
    return _call(node.graph, aten.clone.default, node, memory_format=torch.contiguous_format)


def _sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*map_arg(args, value_of), **kwargs)
    return node


def _erase_unused(nodes: Iterable[Node]) -> None:
    unused = list(nodes)
    while unused:
        node = unused.pop()
        if not node.users and not node.is_impure() and node in node.graph.nodes:
            unused += node.all_input_nodes
            node.graph.erase_node(node)
