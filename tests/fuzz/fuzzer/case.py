"""Runs a generated kernel under its schedules, and compares each run with the interpreter's, or PyTorch's."""

import math
import runpy
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from on_gpu import on_the_gpu

import wave_dsl as wave
from wave_dsl.backends.cpu.launch import launcher as cpu_launch
from wave_dsl.backends.gpu.passes import long_sorts, merge_sort
from wave_dsl.ir.core import Program
from wave_dsl.ir.verifier import verify
from wave_dsl.jit import lowering, preparation
from wave_dsl.passes import launches, part_counts
from wave_dsl.targets.cpu import missing_features

from . import oracle
from .tensors import POISON, Guarded, Tensor

__all__ = ["Case", "FormulaCase", "Tensor", "load"]

# Any other refusal of a generated kernel is a fault.
_OF_A_SCHEDULE = ("cannot be spread", "of shared memory", "waves of")
_OF_A_PROGRAM = ("which this tile lacks",)
_OF_A_TARGET = ("no 64-bit atomics", "buffers, results", "device has no")


@dataclass
class Case:
    kernel: wave.Kernel
    arguments: dict
    """A string names an earlier one that is the same tensor."""
    schedules: list
    errors: dict = field(default_factory=dict)
    """For each argument that is written and each result's position, how far a correct run may be off."""

    @mock.patch.object(lowering, "cached", lambda key, make: make())  # some checks alter a pass
    def check(self, target, most=math.inf, is_worth_running=lambda: True):
        """Gives how many schedules passed, up to `most`. It asks `is_worth_running` after each lowering."""
        try:
            expected, ran = self._expected(), 0
        except wave.WaveError as error:
            if _says(error, _OF_A_PROGRAM):
                return 0
            raise
        for number, schedule in enumerate(self.schedules):
            try:
                ran += ran < most and self._check_schedule(target, dict(schedule), expected, is_worth_running)
            except Exception as error:
                error.add_note(f"on {target}, under schedule {number}")
                raise
        if most > 2:
            self._check_in_parts(target, expected)
        return ran

    def _check_in_parts(self, target, expected):
        """Few programs are long enough to be cut into launches, so here all are cut that can be."""
        options = self.schedules[0] | {"constraints": []}
        with cutting_everything() as has_cut:
            try:
                self._check_schedule(target, options, expected, has_cut)
            except Exception as error:
                error.add_note(f"on {target}, with every reduction, scan and sort cut into parts")
                raise

    def _check_schedule(self, target, options, expected, is_worth_running):
        model = options.pop("cpu", None)
        if target == "cpu" and model and not missing_features("x86_64"):
            target = f"cpu:{model}"
        kernel = self.kernel.with_options(target=target, **options)
        try:
            self._verify(kernel)
            if not is_worth_running():
                return True
            if target.startswith(("cuda:", "rocm:")):
                got = self._run(on_the_gpu(kernel))
            else:
                with _guarding_wave_s_own_memory():
                    got = self._run(kernel, is_simulated=target.startswith("sim:"))
        except wave.WaveError as error:
            if _says(error, _OF_A_PROGRAM + _OF_A_TARGET + _OF_A_SCHEDULE * bool(options["constraints"])):
                return False
            raise
        self._compare(got, expected)
        return True

    def _verify(self, kernel):
        for launch in kernel.compile(**self._arguments()[0])._jit.launches:
            for stage in (stage for stage in launch.stages.values() if isinstance(stage, Program)):
                verify(stage)

    def _expected(self):
        return self._run(self.kernel.with_options(target="interpret"))

    def _compare(self, got, expected):
        for name, error in self.errors.items():
            label = name if isinstance(name, str) else f"result {name}"
            _assert_near(got[name], expected[name], 2 * error, label)

    def _arguments(self):
        arguments, memories = {}, {}
        for name, argument in self.arguments.items():
            if isinstance(argument, Tensor):
                arguments[name], memories[name] = argument.guarded()
                if name not in self.errors:
                    memories[name].forbid_writes()
            else:
                arguments[name] = arguments.get(argument, argument)
        return arguments, memories

    def _run(self, kernel, is_simulated=False):
        arguments, memories = self._arguments()
        results = kernel.simulate(**arguments).result if is_simulated else kernel(**arguments)
        outputs = dict(enumerate(results))
        for name in memories.keys() & self.errors.keys():
            outputs[name] = arguments[name].clone()
            _bits(arguments[name]).fill_(-1)
            assert (memories[name].pages == POISON).all(), f"bytes around the elements of {name} have changed"
        return outputs


@dataclass(kw_only=True)
class FormulaCase(Case):
    """PyTorch is the judge, of the interpreter too."""

    formula: Callable
    dims: dict
    """Each tensor's."""

    def __post_init__(self):
        self.schedules = [options | {"reciprocal_division": False} for options in self.schedules]

    def _expected(self):
        arguments, _ = self._arguments()
        arguments |= {name: oracle.argument(arguments[name], dims) for name, dims in self.dims.items()}
        expected = self.formula(oracle, **arguments)
        self._compare(super()._expected(), expected, "the interpreter's result")
        return expected

    def _compare(self, got, expected, label="result"):
        for i, bounds in enumerate(expected):
            oracle.assert_within(got[i], bounds, f"{label} {i}")


def load(path):
    return runpy.run_path(str(path))["CASE"]


def _says(error, refusals):
    return any(words in error.args[0] for words in refusals)


@contextmanager
def cutting_everything():
    """Gives a function that says if any was cut. Some parts are empty, and some are shorter than a step."""

    def count(size):
        return part_counts.Count(2 + size % 4, 4 << size.bit_length() // 2)

    cutter = launches._Cutter
    with (
        mock.patch.object(part_counts, "WORTH_A_LAUNCH", 2),
        mock.patch.object(part_counts, "for_scan", lambda scan, plan: count(plan.shapes.sizes[scan.dim])),
        mock.patch.object(part_counts, "for_reduction", lambda *x: count(x[3].shapes.sizes[x[2]])),
        mock.patch.object(launches, "_MOST_UNROLLED_LAUNCHES", 4),
        mock.patch.object(cutter, "_add", autospec=True, side_effect=cutter._add) as cuts,
        mock.patch.multiple(long_sorts, _LONG=8, may_split=lambda _, __, requests: not requests.workgroups),
        mock.patch.object(merge_sort, "_RUN_BITS", 2),
        mock.patch.object(long_sorts, "merge_sort", side_effect=merge_sort.merge_sort) as sorts,
    ):
        yield lambda: cuts.called or sorts.called


@contextmanager
def _guarding_wave_s_own_memory():
    """Results and scratch get guard pages too, and start as poison."""

    def allocator(shape, dtype, _):
        size = math.prod(shape) * dtype.itemsize
        return lambda: (
            Guarded(size).bytes.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
        )

    with (
        mock.patch.object(preparation, "allocator", allocator),
        mock.patch.object(cpu_launch, "allocate", lambda size, _: Guarded(size).bytes.view(torch.int8)),
        mock.patch.object(cpu_launch, "_LARGEST_KEPT_WORKSPACE", 0),
        mock.patch.object(cpu_launch, "_idle", []),
    ):
        yield


def _bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def _assert_near(got, want, tolerance, label):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{label} has another type or shape"
    if got.is_floating_point():
        got, want = got.double(), want.double()
    else:
        got, want = _bits(got), _bits(want)
    torch.testing.assert_close(
        got, want, rtol=0, atol=tolerance, equal_nan=True, msg=lambda x: f"{label}: {x}"
    )
