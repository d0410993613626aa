import pytest

from gpubus.home.epoch_file import EpochFile
from gpubus.home.paths import Home
from gpubus.messages.epochs import Epoch, Whereabouts
from gpubus.model.errors import GpubusError

FORMAT_1 = """{"format": 1, "cluster": "lab", "whereabouts": {"epoch": {"number": 2,
"began_at": 5.0, "moves": 1, "buses": [], "place": "p", "proof": "00"}, "standby": [],
"reached": []}}"""


def in_epoch(number):
    return Whereabouts(epoch=Epoch(number=number))


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "state", tmp_path / "identity")
    for folder in home:
        folder.mkdir()
    return home


def test_format_1_opens(home):
    (home.state / "epoch.json").write_text(FORMAT_1)
    assert EpochFile.of_nodes(home, "lab").read().epoch.rank() == (2, 5.0, 1)


def test_an_older_epoch_never_replaces_a_newer_one(home):
    file = EpochFile.of_nodes(home, "lab")
    file.keep(in_epoch(2))
    file.keep(in_epoch(1))
    assert file.read() == in_epoch(2)


def test_a_user_knows_what_the_machines_host_has_heard_of_the_same_cluster(home):
    EpochFile.of_user(home, "lab").keep(in_epoch(1))
    EpochFile.of_nodes(home, "lab").keep(in_epoch(2))
    assert EpochFile.of_user(home, "lab").read() == in_epoch(2)
    assert EpochFile.of_user(home, "another").read() == Whereabouts()


def test_a_home_that_cannot_be_written_is_no_error(home):
    file = EpochFile.of_user(home, "lab")
    (home.identity / "epoch.lock").mkdir()  # Unlike a mode, this stops root too.
    assert file.keep(in_epoch(1))
    (home.state / "epoch.lock").unlink()
    (home.state / "epoch.lock").mkdir()
    assert not file.keep(in_epoch(2))
    assert file.read() == in_epoch(1)


@pytest.mark.parametrize("damage", ["", "[]", '{"format": 1}', '{"format": null}'])
def test_a_damaged_file_is_written_anew(home, damage):
    (home.state / "epoch.json").write_text(damage)
    file = EpochFile.of_nodes(home, "lab")
    assert file.read() == Whereabouts()
    file.keep(in_epoch(1))
    assert file.read() == in_epoch(1)


def test_a_newer_format_is_refused(home):
    (home.state / "epoch.json").write_text('{"format": 2}')
    with pytest.raises(GpubusError, match="upgrade"):
        EpochFile.of_nodes(home, "lab").read()
