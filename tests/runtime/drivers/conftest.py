import pickle
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LIBRARIES = {"rocm": ("hip.c", "libamdhip64.so"), "cuda": ("cuda.c", "libcuda.so")}
PATIENCE_SECONDS = 120


class StandIn:
    def __init__(self, family, process):
        self.family = family
        self.process = process

    def run(self, scenario, *arguments):
        """Gives `scenario(machine, *arguments)`, a top-level function, called in machine.py's process."""
        pickle.dump((scenario.__code__.co_filename, scenario.__name__, arguments), self.process.stdin)
        self.process.stdin.flush()
        if not select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0]:
            self.process.kill()
            pytest.fail(f"{scenario.__name__} hangs")
        failure, result = pickle.load(self.process.stdout)
        if failure:
            pytest.fail(failure, pytrace=False)
        return result


@pytest.fixture(scope="session", params=LIBRARIES)
def stand_in(request, tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in drivers are built with gcc")
    source, name = LIBRARIES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    library, errors = folder / name, folder / "stderr"
    subprocess.run(
        [
            "gcc",
            "-std=gnu11",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{name}",
            HERE / source,
            "-o",
            library,
            "-ldl",
        ],
        check=True,
    )
    command = [sys.executable, "-P", HERE / "machine.py", request.param, library]
    with errors.open("w") as stderr:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)
    yield StandIn(request.param, process)
    try:
        process.communicate(timeout=PATIENCE_SECONDS)
    finally:
        process.kill()
    assert (process.returncode, errors.read_text()) == (0, ""), "the process should exit cleanly"
