import codecs

import pytest

from gpubus.home.settings import read_settings
from gpubus.model.errors import GpubusError, InputError

SETTINGS = '[scheduler]\nplacement = "first-fit"\n\n[[host]]\nname = "box"\nbeacon = "2s"\n'


def settings_from(tmp_path, data):
    (tmp_path / "gpubus.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_settings(tmp_path / "gpubus.toml")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + SETTINGS.encode(),
        SETTINGS.replace("\n", "\r\n").encode("utf-16"),
        SETTINGS.replace("\n", "\r").encode(),
        b"# caf\xe9\n" + SETTINGS.replace("first-fit", "First-Fit").encode(),
    ],
    ids=["bom", "utf-16", "cr", "latin-1"],
)
def test_settings_as_editors_save_them(tmp_path, saved):
    settings = settings_from(tmp_path, saved)
    assert (settings.scheduler.placement, settings.host[0].beacon) == ("first-fit", 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[scheduler]\nplacment = "first-fit"', "Did you mean 'placement'"),
        ('[scheduler]\nplacement = "firstfit"', "Did you mean 'first-fit'"),
        ('[scheduler]\nqueue = "fair"\npause_long_jobs = true', 'line 3.* needs .* "auto"'),
        ('[host]\nname = "box"', r"\[\[host\]\]"),
        ("[[host]]\nvlan = 10", "number 1: name is missing"),
        ('[[host]]\nname = "a.b"', "not a name"),
        ('[[host]]\nname = "a"\ntrusted_users = ["ann, bob"]', "'ann, bob' is not a name"),
        ('[[host]]\nname = "a"\nbeacon = 1s', "line 3"),
        ('[[router]]\nname = "r"\nvlans = [10, 10]', "different VLANs"),
        ('[[scheduler.user]]\nname = "a"\n' * 2, "line 4, .* number 2: 'a' is given twice"),
        ('[[scheduler.user]]\nname = "a"\nmax_gpu = 2', "line 3, .*\nDid you mean 'max_gpus'"),
        ('[[scheduler.gpu]]\nmodel = "T4"', "number 1: speed is missing"),
        ("[[scheduler.gpu]]\nmodel = 4090\nspeed = 2", "line 2, .* in quotes"),
        ('[[scheduler.gpu]]\nmodel = "T4"\nspeed = 0', "line 3, .* from 0.001 to 1000"),
        ('[[scheduler.gpu]]\nmodel = "T4"\nspeed = nan', "from 0.001 to 1000"),
        ('[[scheduler.gpu]]\nmodel = "T4"\n[[scheduler.gpu]]\nmodel = "t4"', "given twice"),
        ('[[host]]\nname = "a"\nemulate_gpus = "2:V100:24G"', "line 3, .*\n.* 2x24G:V100"),
    ],
)
def test_a_mistake_in_settings_says_where_and_what(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        settings_from(tmp_path, text)


def test_settings_from_a_newer_release_say_so(tmp_path):
    with pytest.raises(GpubusError, match="format 2"):
        settings_from(tmp_path, "format = 2\nnovelty = 1")
