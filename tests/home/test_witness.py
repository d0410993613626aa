from pathlib import Path

import pytest

from gpubus.home.paths import WITNESS_VARIABLE
from gpubus.home.witness import Witness
from gpubus.messages.asking import ForgetHost as Name

JOURNAL = Path("/srv/head/journal.db")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(WITNESS_VARIABLE, str(tmp_path / "witnesses"))
    return tmp_path / "witnesses"


def test_a_witness_gives_the_last_record_even_if_an_earlier_one_was_longer():
    witness = Witness(JOURNAL, "one", Name)
    assert witness.read() is None
    witness.write(Name(name="a long name"))
    witness.write(Name(name="short"))
    assert Witness(JOURNAL, "one", Name).read() == Name(name="short")


def test_a_new_database_in_the_same_place_has_a_witness_of_its_own():
    Witness(JOURNAL, "one", Name).write(Name(name="old"))
    assert Witness(JOURNAL, "two", Name).read() is None


def test_a_damaged_witness_says_nothing(folder):
    witness = Witness(JOURNAL, "one", Name)
    (path,) = folder.iterdir()
    path.write_bytes(b"\xff" * 40)
    assert witness.read() is None


def test_a_service_goes_on_where_no_witness_can_be_kept(folder):
    folder.write_text("a file is in the way")
    witness = Witness(JOURNAL, "one", Name)
    witness.write(Name(name="lost"))
    assert witness.read() is None
