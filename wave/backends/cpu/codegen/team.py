"""The functions by which a team of threads starts, and shares the workgroups out.

Each worker has a queue with an even share, as in PyTorch's own loops, so a core meets the rows that the last
op left in its caches. Then it helps with the others', so a slow core or a light tile leaves nobody idle.
"""

from __future__ import annotations

from ....codegen.mlir import quoted
from ....ir.launch import CACHE_LINE, THREAD_NUMBER_AT, WORKER_COUNTER_AT, Interface, Source
from ....targets.cpu import CpuTarget

NONE_LEFT = -1
PRIVATE = 'no_inline, sym_visibility = "private"'
_ARGUMENTS = "!llvm.ptr", "!llvm.ptr", "i32", "i32", "i64"
CALL_TYPE = f"({', '.join(_ARGUMENTS)}) -> i32"


def functions(interface: Interface, target: CpuTarget) -> list[str]:
    # IREE takes a second call of one function for recursion.
    calls = (_indirect_call(name, target) for name in ("start_team", "thread_number"))
    return "".join([*calls, _worker_number(), _draw(interface)]).strip().splitlines()


def _indirect_call(name: str, target: CpuTarget) -> str:
    """Calls its last argument on the others. It is assembly because IREE rejects an indirect call."""
    arguments = ", ".join(f"%argument{i}: {type}" for i, type in enumerate(_ARGUMENTS))
    return f"""
llvm.func internal @{name}({arguments}) -> i32 attributes {{{PRIVATE}, passthrough = ["naked"]}} {{
  llvm.inline_asm has_side_effects {quoted(target.assembly.jump_to_fifth_argument)}, "" : () -> ()
  llvm.unreachable
}}"""


def _worker_number() -> str:
    """OpenMP's number for the thread, which is the same in every launch. Any other thread draws one."""
    return f"""
llvm.func internal @worker_number(%workspace: !llvm.ptr) -> i64 attributes {{{PRIVATE}}} {{
  %none = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %unused = arith.constant 0 : i32
  %function_at = llvm.getelementptr %workspace[{THREAD_NUMBER_AT}] : (!llvm.ptr) -> !llvm.ptr, i8
  %function = llvm.load %function_at : !llvm.ptr -> i64
  %has_number = arith.cmpi ne, %function, %none : i64
  llvm.cond_br %has_number, ^ask, ^draw
^ask:
  %narrow = llvm.call @thread_number(%workspace, %workspace, %unused, %unused, %function) : {CALL_TYPE}
  %number = arith.extsi %narrow : i32 to i64
  llvm.return %number : i64
^draw:
  %counter = llvm.getelementptr %workspace[{WORKER_COUNTER_AT}] : (!llvm.ptr) -> !llvm.ptr, i8
  %drawn = llvm.atomicrmw add %counter, %one monotonic : !llvm.ptr, i64
  llvm.return %drawn : i64
}}"""


def _draw(interface: Interface) -> str:
    """A worker's next workgroup. It looks before it takes, as a write would move the queue's line."""
    workers_at, line = interface.workspace_offsets()[Source("workers")], f"!llvm.array<{CACHE_LINE} x i8>"
    return f"""
llvm.func internal @draw(%workspace: !llvm.ptr, %worker: i64) -> i64 attributes {{{PRIVATE}}} {{
  %one = arith.constant 1 : i64
  %zero = arith.constant 0 : i64
  %none_left = arith.constant {NONE_LEFT} : i64
  %workers_at = llvm.getelementptr %workspace[{workers_at}] : (!llvm.ptr) -> !llvm.ptr, i8
  %workers = llvm.load %workers_at : !llvm.ptr -> i64
  %queues = llvm.getelementptr %workspace[{interface.queues_offset}] : (!llvm.ptr) -> !llvm.ptr, i8
  llvm.br ^look(%worker : i64)
^look(%owner: i64):
  %next_at = llvm.getelementptr %queues[%owner] : (!llvm.ptr, i64) -> !llvm.ptr, {line}
  %end_at = llvm.getelementptr %next_at[1] : (!llvm.ptr) -> !llvm.ptr, i64
  %end = llvm.load %end_at : !llvm.ptr -> i64
  %seen = llvm.load %next_at atomic monotonic <alignment = 8> : !llvm.ptr -> i64
  %has_some = arith.cmpi slt, %seen, %end : i64
  llvm.cond_br %has_some, ^take, ^move_on
^take:
  %taken = llvm.atomicrmw add %next_at, %one monotonic : !llvm.ptr, i64
  %is_valid = arith.cmpi slt, %taken, %end : i64
  llvm.cond_br %is_valid, ^done(%taken : i64), ^move_on
^move_on:
  %after = arith.addi %owner, %one : i64
  %wraps = arith.cmpi eq, %after, %workers : i64
  %other = arith.select %wraps, %zero, %after : i64
  %is_back = arith.cmpi eq, %other, %worker : i64
  llvm.cond_br %is_back, ^done(%none_left : i64), ^look(%other : i64)
^done(%workgroup: i64):
  llvm.return %workgroup : i64
}}"""
