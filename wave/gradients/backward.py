"""Makes the program of a backward: the forward again, then each op's rule, from the last op to the first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..errors import WaveError
from ..ir.core import Block, Buffer, Op, Program
from ..ir.layout import Dim
from ..ops.elementwise import POINTWISE
from ..ops.indexed import Previous, Reshape, Take
from ..ops.leaves import Parameter
from ..ops.loop import GetResult, Reduction
from ..ops.memory import Read, Stage, Write
from ..ops.mma import Mma
from ..ops.reduce import Contraction, Reduce, combining_function
from ..ops.scan import Scan
from ..passes.base import Pass
from ..passes.canonicalize import remove_dead_code
from ..tracing.size_rules import Definition, Factoring, Rule
from .activity import active_values
from .contractions import reverse_mma, reverse_reduce, reverse_row_scale, row_scales
from .flattening import flatten
from .forward import Forward, Saved
from .memories import Memories
from .peaks import idle_peaks
from .pointwise import beside_a_fill, filled_values, operand_gradients, support
from .rearrangements import reverse_reshape, reverse_take
from .recurrences import Recurrence
from .replay import Replay
from .scans import reverse_scan
from .scattering import Scatterer
from .sweep import Gradient, wide


class Backward(NamedTuple):
    program: Program
    gradients: tuple[Buffer, ...]
    """The results, one for each wanted argument."""
    rules: tuple[Rule, ...]


class Style(NamedTuple):
    """Choices that change only speed and rounding."""

    is_ordered: bool = False
    """Whether float atomics are ruled out."""
    has_slow_atomics: bool = False
    longest_first: tuple[Dim, ...] = ()
    """The forward's `window_dims`, by their sizes."""


def derive(
    forward: Forward,
    wanted: Sequence[str],
    seeds: Mapping[Buffer, Buffer],
    saved: Saved,
    style: Style,
) -> Backward:
    """`wanted` names tensors and float scalars. `seeds` has the buffers of the results' gradients.

    The program reads those of the `saved` values that it needs.
    """
    reverse = _Reverse(forward, wanted, seeds, saved, style)
    replay = reverse.replay
    reverse.backwards(replay.program.body.ops)
    replay.builder.location = forward.program.location
    gradients = tuple(reverse.result(name) for name in wanted)
    body = Block((*replay.temporaries.fills, *replay.builder.finish().ops))
    program = _only_for(Program(f"{forward.program.name}_backward", body), gradients)
    if atomic := next((op for op in program.body.walk() if isinstance(op, Previous)), None):
        raise _through_an_atomic(atomic)
    rules = [rule for rule in forward.rules if isinstance(rule, Definition | Factoring)]
    return Backward(program, gradients, (*rules, *replay.temporaries.rules))


def _through_an_atomic(op: Op) -> WaveError:
    return WaveError(
        "the gradient depends on an atomic's result, which a backward cannot compute again",
        "Attach a backward with register_backward, or make the atomic in a kernel of its own.",
        op.location,
    )


class _Reverse:
    def __init__(
        self,
        forward: Forward,
        wanted: Sequence[str],
        seeds: Mapping[Buffer, Buffer],
        saved: Saved,
        style: Style,
    ) -> None:
        flat, self.forward = flatten(forward.program), forward
        program, arguments = flat.program, forward.arguments.values()
        values = {
            op: buffer
            for key, buffer in saved.items()
            for op in ([flat.values[key]] if isinstance(key, Op) else flat.results[key])
        }
        self.replay = replay = Replay(program, active_values(program, wanted, seeds), forward, values)
        self.scatterer = Scatterer(replay.temporaries, style.is_ordered, style.has_slow_atomics)
        self.memories = Memories(self.scatterer, arguments, seeds, style.longest_first)
        outputs = {op for op in program.body.walk() if op in replay.active and self.memories.matters(op)}
        replay.detached = idle_peaks(program, outputs, flat.nonempty)
        self.extremes, self.filled = flat.extremes, filled_values(program)
        self.settled: set[tuple[Op, int]] = set()
        """The operands, by user and place, that have got their gradients by a shorter way."""
        self.of_results: defaultdict[Op, dict[int, Gradient]] = defaultdict(dict)
        self.scalars: dict[str, Gradient] = {}
        replay.first_run()
        self.memories.begin()

    def forwards(self, loop: Reduction, position: Op, state: Sequence[Op], may_exit: bool) -> list[Op]:
        return self.replay.forwards(loop, position, state, may_exit)

    def backwards(self, ops: Sequence[Op]) -> None:
        sweep = self.replay
        for op in reversed(ops):
            sweep.builder.location = op.location
            if isinstance(op, Reduction):
                if op in self.of_results or any(map(self._is_reversed_write, op.body.walk())):
                    recurrence = Recurrence(op, self, sweep.temporaries)
                    recurrence.reverse(self.of_results.pop(op, {}))
            elif isinstance(op, Write):
                if op in self.extremes and self._is_reversed_write(op):
                    self.memories.reverse_extreme(op, *self.extremes[op])
                elif self._is_reversed_write(op):
                    self.memories.reverse_write(op)
            elif (terms := sweep.gradients_of(op)) and op not in sweep.detached:
                conditions = support(sweep, op)
                self._value(op, sweep.total([term.only_where(*conditions) for term in terms]))

    def result(self, name: str) -> Buffer:
        sweep, title = self.replay, f"gradient of {name}"
        if name in self.forward.arguments:
            return self.memories.gradient_of(self.forward.arguments[name], title)
        result = Buffer(title, (), self.forward.scalars[name])
        gradient = self.scalars.get(name) or Gradient(sweep.constant(0, wide(result.dtype)))
        sweep.temporaries.store(sweep.masked(*gradient), result)
        return result

    def _is_reversed_write(self, op: Op) -> bool:
        """A write of a constant still clears the gradient of what it replaces."""
        return self.memories.matters(op) and (op in self.replay.active or op.writes in self.memories.twins)

    def _value(self, op: Op, gradient: Gradient) -> None:
        sweep = self.replay
        if isinstance(op, Contraction) and combining_function(op) == "add":
            self._settle_row_scales(op, gradient)
        match op:
            case _ if isinstance(op, POINTWISE):
                for place, found in operand_gradients(sweep, op, gradient, sweep.new):
                    if (op, place) not in self.settled:
                        found = found._replace(value=sweep.without_division(found.value))
                        found = found.only_where(*beside_a_fill(sweep, op, place, self.filled))
                        sweep.send(op.operands[place], found, op.dims)
            case Mma():
                reverse_mma(sweep, op, gradient)
            case Reduce():
                reverse_reduce(sweep, op, gradient, sweep.saved.__contains__)
            case Scan():
                reverse_scan(sweep, op, gradient)
            case Stage():
                sweep.send(op.source, gradient, op.dims)
            case Reshape():
                reverse_reshape(sweep, op, gradient)
            case Take():
                reverse_take(self.scatterer, op, gradient)
            case Read():
                self.memories.reverse_read(op, gradient)
            case GetResult():
                self.of_results[op.source][op.res_idx] = gradient
            case Parameter():
                self.scalars[op.source.name] = gradient
            case _:
                assert isinstance(op, Previous), f"{type(op).__name__} has no derivative"
                raise _through_an_atomic(op)

    def _settle_row_scales(self, op: Contraction, gradient: Gradient) -> None:
        """It pays where the terms are large, so that another pass would compute them again."""
        sweep = self.replay
        for operand in (x for x in op.inputs if not sweep.budget.fits(x.dims)):
            for scale in row_scales(sweep, op, operand):
                if scale.value not in sweep.detached:
                    reverse_row_scale(sweep, op, gradient, scale)
                    self.settled.add((scale.user, scale.place))


def _only_for(program: Program, results: Collection[Buffer]) -> Program:
    """The program with only the writes that the results need, directly or through other memories."""
    needed = set(results)
    while True:
        rest = remove_dead_code(_OnlyWrites(program, needed).run())
        if not (more := (set(rest.buffers()) & program.written()) - needed):
            return rest
        needed |= more


class _OnlyWrites(Pass):
    def __init__(self, program: Program, buffers: Collection[Buffer]) -> None:
        super().__init__(program)
        self.buffers = buffers

    def rewrite(self, op: Op) -> Op:
        return self.omitted() if op.writes and op.writes not in self.buffers else self.copy(op)
