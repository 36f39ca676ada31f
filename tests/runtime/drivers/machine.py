"""A process in which PyTorch seems to have two GPUs, and IREE's real driver talks to a stand-in library.

It reads the names of scenarios from stdin, calls each with the `Machine`, and pickles the answer to stdout.
"""

import ctypes
import functools
import os
import pickle
import runpy
import sys
import threading
import traceback
from collections import defaultdict
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from types import SimpleNamespace

from wave_dsl.runtime import torch_gpu


class Machine:
    """A kernel runs as late as a GPU may run it: when something waits for its stream."""

    def __init__(self, family, library_path):
        self.family = family
        self.library = ctypes.CDLL(library_path)  # as PyTorch would have, so IREE has to find it
        self.hooks = {
            "on_launch": CFUNCTYPE(None, c_int, c_void_p, POINTER(c_uint), POINTER(c_void_p))(self._launch),
            "on_wait": CFUNCTYPE(None, c_void_p)(self._wait),
            "on_other_call": CFUNCTYPE(None, c_char_p)(lambda name: self.log.append((name.decode(),))),
        }
        for name, hook in self.hooks.items():
            c_void_p.in_dll(self.library, name).value = ctypes.cast(hook, c_void_p).value
        self.pending = defaultdict(list)
        self.running = threading.Lock()
        torch_gpu.made_current = self._made_current
        torch_gpu.current_stream = self._current_stream
        torch_gpu.is_capturing_graph = lambda: self.is_capturing_graph

    def reset(self):
        """Scenarios set these."""
        self.stream = 0
        self.is_capturing_graph = False
        self.pointers = self.words = 0  # How many the kernel takes, which a driver is not told.
        self.kernel = lambda launch: None
        self.log = []

    def _launch(self, gpu, stream, sizes, arguments):
        addresses = arguments[: self.pointers + self.words]
        launch = SimpleNamespace(
            gpu=gpu,
            stream=stream or 0,
            grid=sizes[0:3],
            block=sizes[3:6],
            dynamic_shared_bytes=sizes[6],
            pointers=[c_void_p.from_address(address).value for address in addresses[: self.pointers]],
            words=[c_uint.from_address(address).value for address in addresses[self.pointers :]],
        )
        self.log.append(("launch", launch))
        self.pending[launch.stream].append(launch)

    def _wait(self, stream):
        with self.running:
            while launches := self.pending[stream or 0]:
                self.kernel(launches.pop(0))
                self.log.append(("kernel done",))
                self.library.finish_launch()

    @contextmanager
    def _made_current(self, device):
        """Like PyTorch, this takes a thread with no context to be on GPU 0 already."""
        before = max(self.library.current_gpu(), 0)
        if before != device.index:
            self.library.set_current_gpu(device.index)
        try:
            yield
        finally:
            if before != device.index:
                self.library.set_current_gpu(before)

    def _current_stream(self):
        def synchronize():
            self.library.set_current_gpu(max(self.library.current_gpu(), 0))
            self.log.append(("PyTorch synchronizes", self.stream))

        return SimpleNamespace(cuda_stream=self.stream, synchronize=synchronize)


def serve(machine):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    names_in = functools.cache(runpy.run_path)
    while sys.stdin.buffer.peek():
        file, name, arguments = pickle.load(sys.stdin.buffer)
        machine.reset()
        try:
            answer = None, names_in(file)[name](machine, *arguments)
        except Exception:
            answer = traceback.format_exc(), None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(Machine(*sys.argv[1:]))
