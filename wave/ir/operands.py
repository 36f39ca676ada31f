"""Names for an op's operands. Its class declares them in the order in which `op.operands` holds them:

    class Reduction(RegionOp):
        start, stop = Operand(), Operand()
        init_args = Operands()

Then `loop.stop` reads one, and `loop.replace(stop=end)` makes a copy with another. Single operands always
come before groups, so a subclass may add either to those of its base.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from .core import Op

Key = TypeVar("Key")


class Operand:
    def __set_name__(self, owner: type[Op], name: str) -> None:
        self._index = len(owner.single_operands)
        owner.single_operands += (name,)

    def __get__(self, op: Op, owner: object) -> Op:
        return op.operands[self._index]


class OperandGroup:
    def __init__(self, count: Callable[[Any], int] | None = None) -> None:
        """`count` tells from the op how many there are. Without it, the group is all that are left."""
        self._count = count

    def __set_name__(self, owner: type[Op], name: str) -> None:
        self._earlier_counts = [group._count for group in owner.operand_groups.values() if group._count]
        owner.operand_groups = {**owner.operand_groups, name: self}

    def of(self, op: Op) -> tuple[Op, ...]:
        start = len(op.single_operands) + sum(count(op) for count in self._earlier_counts)
        return op.operands[start : self._count and start + self._count(op)]


class Operands(OperandGroup):
    def __get__(self, op: Op, owner: object) -> tuple[Op, ...]:
        return self.of(op)


class OptionalOperand(OperandGroup):
    def __get__(self, op: Op, owner: object) -> Op | None:
        return next(iter(self.of(op)), None)


class OperandsByKey(OperandGroup, Generic[Key]):
    """One operand for each of the op's `keys`, such as a stride for each dimension."""

    def __init__(self, keys: Callable[[Any], Sequence[Key]]) -> None:
        super().__init__(lambda op: len(keys(op)))
        self._keys = keys

    def __get__(self, op: Op, owner: object) -> dict[Key, Op]:
        return dict(zip(self._keys(op), self.of(op), strict=True))


def operands_with(op: Op, changes: dict[str, Any]) -> tuple[Op, ...]:
    """The op's operands, with those replaced that `changes` names. The names are removed from `changes`."""
    operands = [changes.pop(name, old) for name, old in zip(op.single_operands, op.operands)]
    for name, group in op.operand_groups.items():
        new = changes.pop(name, group.of(op))
        operands += new.values() if isinstance(new, dict) else new if isinstance(new, Sequence) else [new]
    unknown = changes.keys() - vars(op).keys()
    assert not unknown, f"{type(op).__name__} has no {' or '.join(unknown)}"
    return tuple(operands)
