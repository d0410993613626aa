import pytest

from support.moves_bench import MovesBench


@pytest.fixture
def new_lab(tmp_path):
    """Make a bench with these settings, and no hosts."""
    labs = []

    def make(**settings):
        labs.append(MovesBench(tmp_path / f"journal{len(labs)}.db", **settings))
        return labs[-1]

    yield make
    for lab in labs:
        lab.journal.close()


@pytest.fixture
def lab(new_lab):
    """A bench with one host, `old`, of one slow GPU."""
    lab = new_lab()
    lab.host("old", "slow")
    return lab
