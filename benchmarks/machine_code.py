"""Static estimates from a GPU's machine code: its main loop, its registers and its occupancy."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas

_NVIDIA_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_TRIPS = 100
_UNIT = 16 * 16 * 16


class Code(NamedTuple):
    """What a compiler made of a kernel. `text` is AMD's assembly or NVIDIA's PTX."""

    text: str
    waves: int
    dynamic_shared_bytes: int


class Estimate(NamedTuple):
    loop: list[str]
    """The instructions of one trip, as one wave runs them."""
    units: float
    """The 16 x 16 x 16 products in them."""
    cycles: float | None
    registers: int
    spilled_bytes: int
    shared_bytes: int
    occupancy: int
    """Waves on one processor (a CU or an SM), as registers and shared memory allow."""
    accesses: list[str]
    """Every load and store of global memory, in the loop or not."""
    warnings: Sequence[str] = ()
    """What `ptxas` says that it had to do at a cost, such as to serialize `wgmma`."""

    @property
    def instructions_per_unit(self) -> float:
        return len(self.loop) / self.units


def estimate(code: Code, architecture: str) -> Estimate:
    return _nvidia(code, architecture) if architecture.startswith("sm_") else _amd(code)


def _amd(code: Code) -> Estimate:
    def field(name: str) -> int:
        return int(re.search(rf"\.{name}: +(\d+)", code.text)[1])

    body = code.text.partition(".section\t.rodata")[0]
    lines = [line.partition(";")[0].strip() for line in body.splitlines()]
    lines = [line for line in lines if re.match(r"\.LBB\w+:|[a-z]\w+( |$)", line)]
    loop = _main_loop(lines, r"s_c?branch\w* (\.LBB\w+)")
    registers, shared = field("vgpr_count"), field("group_segment_fixed_size") + code.dynamic_shared_bytes
    # CDNA 3: four SIMDs, each with 512 registers a lane, handed out in eights, and up to 8 waves.
    groups = min(4 * min(8, 512 // _round_up(registers, 8)) // code.waves, (64 << 10) // max(shared, 1))
    return Estimate(
        loop,
        _units(loop),
        _cycles(loop) if loop else None,
        registers,
        field("private_segment_fixed_size") + 4 * field("sgpr_spill_count"),
        shared,
        groups * code.waves,
        [line.split()[0] for line in lines if re.match(r"(global|buffer|flat)_(load|store)", line)],
    )


def _nvidia(code: Code, architecture: str) -> Estimate:
    """PTX is not what runs, so both sides go through the same `ptxas`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(code.text)
        assemble = [
            get_ptxas(int(re.sub(r"\D", "", architecture))).path,
            "-v",
            f"--gpu-name={architecture}",
            "kernel.ptx",
            "-o",
            "kernel.cubin",
        ]
        report = subprocess.run(assemble, cwd=folder, capture_output=True, text=True, check=True).stderr
        sass = subprocess.check_output(
            [_NVIDIA_TOOLS / "nvdisasm", "-c", "kernel.cubin"],
            cwd=folder,
            text=True,
            stderr=subprocess.DEVNULL,
        )
    found = (re.match(r"(\.L_\w+:)|\s+/\*\w+\*/\s+(.*?) *;", line) for line in sass.splitlines())
    lines = [match[1] or match[2] for match in found if match]
    loop = _main_loop(lines, r"BRA.*\((\.L_\w+)\)")
    registers, static = int(re.search(r"(\d+) registers", report)[1]), re.search(r"(\d+) bytes smem", report)
    shared = code.dynamic_shared_bytes + (int(static[1]) if static else 0)
    # Four quarters, each with 512 registers a lane and up to 16 warps. A block reserves 1 KiB.
    capacity = (164 if architecture == "sm_80" else 228) << 10
    groups = min(4 * min(16, 512 // _round_up(registers, 8)) // code.waves, capacity // (shared + 1024), 32)
    return Estimate(
        loop,
        _units(loop),
        None,
        registers,
        int(re.search(r"(\d+) bytes spill stores", report)[1]),
        shared,
        groups * code.waves,
        [match[0] for line in lines if (match := re.search(r"\b(LDG|STG)\S*", line))],
        re.findall(r"\(C75\d\d\).*", report),
    )


def _main_loop(lines: list[str], branch: str) -> list[str]:
    """Of the loops with matrix instructions, the one that takes the fewest instructions for each.

    That is the steady state: others handle the edges. Both sides of a branch within it count.
    """
    loops = [loop for loop in _loops(lines, branch) if _units(loop)]
    return min(loops, key=lambda loop: len(loop) / _units(loop), default=[])


def _loops(lines: list[str], branch: str) -> Iterator[list[str]]:
    """The instructions of each natural loop, in program order. A loop has those of the loops within it."""
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    after: dict[int, list[int]] = {}
    for i, line in enumerate(lines):
        jump = re.search(branch, line)
        falls = i + 1 < len(lines) and not re.match(r"s_branch|s_endpgm|BRA `|EXIT", line)
        after[i] = [i + 1] * falls + ([labels[jump[1]]] if jump else [])

    before: dict[int, list[int]] = {}
    for i, targets in after.items():
        for target in targets:
            before.setdefault(target, []).append(i)

    def reached(starts: list[int], edges: dict[int, list[int]], wall: int) -> set[int]:
        seen, pending = set(), list(starts)
        while pending:
            if (i := pending.pop()) not in seen and i != wall:
                seen.add(i)
                pending += edges.get(i, ())
        return seen

    for head in labels.values():
        outside = reached([0], after, head)
        if latches := [i for i in before.get(head, ()) if i not in outside]:
            members = reached(latches, before, head) & reached(after[head], after, head)
            yield [lines[i] for i in sorted(members) if not lines[i].endswith(":")]


def _units(loop: list[str]) -> float:
    total = 0
    for line in loop:
        if shape := re.search(r"v_mfma_\w+?_(\d+)x(\d+)x(\d+)|HMMA\.(16)(8)(\d+)", line):
            m, n, k = map(int, filter(None, shape.groups()))
            total += m * n * k
        elif shape := re.search(r"GMMA\.64x(\d+)x(\d+)", line):
            total += 16 * int(shape[1]) * int(shape[2])  # one wave's rows
    return total / _UNIT


def _cycles(loop: list[str]) -> float:
    text = "\n".join(line for line in loop if "branch" not in line)
    command = ["llvm-mca", "-mtriple=amdgcn-amd-amdhsa", "-mcpu=gfx942", f"-iterations={_TRIPS}"]
    report = subprocess.check_output(command, input=text, text=True)
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / _TRIPS


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
