"""Makes a kernel's function of a program in tile IR.

The function adds the program's ops to the current session, as the code that was traced for it would. So the
tracer, the interpreter and all that is built on them need not know that there is no such code.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..ir.core import Block, Buffer, Op, Program
from ..ops.elementwise import broadcast
from ..ops.leaves import Constant, constant_value
from ..ops.loop import GetResult, Reduction
from ..ops.memory import Clear, Write
from .memory import ConstantMemory, Memory, MemoryType
from .register import wrap
from .session import LoopHead, current
from .signature import Signature
from .size_rules import Definition, Rule
from .zeros import new_zeros


def signature_of(
    program: Program,
    parameters: Sequence[inspect.Parameter],
    arguments: Mapping[str, Buffer],
    results: Buffer | Sequence[Buffer] | None,
    rules: Sequence[Rule] = (),
    tables: Mapping[Buffer, torch.Tensor] = {},
) -> Signature:
    """The signature of a function that replays `program`.

    `arguments` has the buffer of each tensor that is given. Other buffers are constants, which hold their
    contents or have them in `tables`, or are made by the program, or are `results` that it writes once and
    whole. `rules` size the dimensions that no argument has, and check the others.
    """
    returned = [results] if isinstance(results, Buffer) else list(results or ())
    _check_buffers(program, [*arguments.values(), *tables], returned)
    constants = {x: _constant(x, rules) for x in program.buffers() if x.contents is not None}
    constants |= {x: ConstantMemory(tables[x], x.dims) for x in program.buffers() if x in tables}
    python = inspect.Signature(parameters)

    def function(*args: Any, **kwargs: Any) -> Any:
        given = python.bind(*args, **kwargs).arguments
        for rule in rules:
            current().require(rule)
        replay = _Replay(constants | {buffer: given[name] for name, buffer in arguments.items()}, returned)
        replay.block(program.body)
        values = tuple(replay.results[buffer] for buffer in returned)
        return values[0] if isinstance(results, Buffer) else values or None

    function.__name__, function.__qualname__ = program.name, f"<program>.{program.name}"
    vars(function).update(__signature__=python, constants=[constants[x] for x in tables if x in constants])
    signature = Signature(function, {})
    signature.location = program.location or signature.location
    return signature


def tensor_parameter(name: str, buffer: Buffer) -> inspect.Parameter:
    annotation = MemoryType(buffer.dims, buffer.dtype, None)
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)


def _check_buffers(program: Program, arguments: Sequence[Buffer], results: Sequence[Buffer]) -> None:
    made = [op.buffer for op in program.body.ops if isinstance(op, Clear)]
    for buffer in program.buffers():
        is_supplied = buffer in (*arguments, *results, *made) or buffer.contents is not None
        assert is_supplied, f"nothing supplies {buffer}"
    for buffer in (buffer for buffer in results if buffer not in made):
        write, *others = (op for op in program.body.walk() if buffer in (op.reads, op.writes))
        is_whole = type(write) is Write and write in program.body.ops and constant_value(write.mask)
        assert is_whole and not others, f"{buffer} is not just written whole, so it has to be a parameter"


def _constant(buffer: Buffer, rules: Sequence[Rule]) -> Memory:
    sizes = {x.dim: x.size.value for x in rules if isinstance(x, Definition) and isinstance(x.size, Constant)}
    tensor = torch.empty([int(sizes[dim]) for dim in buffer.dims], dtype=buffer.dtype, device="cpu")
    if buffer.contents:
        tensor = torch.frombuffer(bytearray(buffer.contents), dtype=buffer.dtype).view(tensor.shape)
    return ConstantMemory(tensor, buffer.dims)


class _Replay:
    def __init__(self, memories: dict[Buffer, Memory], results: Sequence[Buffer]) -> None:
        self.results: dict[Buffer, Any] = dict.fromkeys(results)
        """For each, the register that the program writes to it, or the memory if the program makes it."""
        self._session, self._memories = current(), memories
        self._new: dict[Op, Op] = {}
        self._loop_results: dict[Op, Callable[[int], Op]] = {}

    def block(self, block: Block) -> list[Op]:
        """Adds the block's ops to the session, and gives its yields."""
        outer = self._session.location
        for op in block.ops:
            self._session.location = op.location
            if isinstance(op, Reduction):
                self._loop(op)
            elif isinstance(op, GetResult):
                self._new[op] = self._loop_results[op.source](op.res_idx)
            elif isinstance(op, Clear):
                self.results[op.buffer] = self._memories[op.buffer] = new_zeros(
                    op.buffer.dims, op.buffer.dtype, op.is_overwritten
                )
            elif isinstance(op, Write) and op.buffer not in self._memories:
                value = self._session.add(broadcast(self._new[op.value], op.buffer.dims))
                self.results[op.buffer] = wrap(value)
            else:
                self._new[op] = self._session.add(self._copy(op))
        self._session.location = outer
        return self._current(block.yields)

    def _loop(self, loop: Reduction) -> None:
        def body(position: Op, iter_args: Sequence[Op]) -> list[Op]:
            self._new.update(zip(loop.body.arguments, (position, *iter_args)))
            return self.block(loop.body)

        assert loop.body.dim is not None
        head = LoopHead(loop.body.dim, self._current(loop.controls), loop.step, loop.reverse)
        self._loop_results[loop] = self._session.loop(head, self._current(loop.init_args), body)

    def _copy(self, op: Op) -> Op:
        """The op on this call's values and buffers. Two arguments that are one tensor share a buffer."""
        copy = op.replace(operands=tuple(self._current(op.operands)))
        if (buffer := op.reads or op.writes) is None:
            return copy
        memory = self._memories[buffer]
        if op.writes:
            self._session.written_arguments.add(memory._name)
        return copy.replace(buffer=memory._locate())

    def _current(self, values: Sequence[Op]) -> list[Op]:
        return [self._new[value] for value in values]
