import pytest
from fuzzer.case import load


@pytest.fixture
def case(tmp_path):
    """A function from a generated script to its case."""

    def of(script):
        (tmp_path / "generated.py").write_text(script)
        return load(tmp_path / "generated.py")

    return of
