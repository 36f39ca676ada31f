import pytest

from wave_dsl.jit import traces


@pytest.fixture
def runs(monkeypatch):
    """The name of the kernel, each time that its function runs."""
    names, run = [], traces.run

    def counted(session, signature, *rest):
        names.append(signature.name)
        return run(session, signature, *rest)

    monkeypatch.setattr(traces, "run", counted)
    return names
