import pytest

from support.ranks import Gang


@pytest.fixture
def gang(tmp_path, monkeypatch):
    """gang(script, size) starts `script(rank)` on that many ranks, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    gangs = []

    def start(script, size, **options):
        gangs.append(Gang(tmp_path, size, **options))
        return gangs[-1].start(script, *range(size))

    yield start
    for each in gangs:
        each.destroy()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder, on a machine with no cluster."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUBUS_HOME", str(tmp_path / "home"))
