from pathlib import Path

import pytest

from gpubus.home import paths
from gpubus.home.keys import ensure_key, read_key
from gpubus.home.machine import network_file_system
from gpubus.home.paths import Home
from gpubus.model.errors import GpubusError


def test_a_key_is_made_once_and_must_stay_private(tmp_path):
    path = tmp_path / "keys" / "user.key"
    assert ensure_key(path) == ensure_key(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    with pytest.raises(GpubusError, match="chmod 600"):
        read_key(path)


def test_the_longest_mount_decides_whether_a_path_is_on_the_network(tmp_path):
    mounts = tmp_path / "mounts"
    mounts.write_text("a / ext4 rw\nb /lab\\040homes nfs4 rw\nc /lab\\040homes/ann/ssd xfs rw\n")
    kinds = [
        network_file_system(Path(path), mounts)
        for path in ("/lab homes/ann", "/lab homes/ann/ssd/x", "/lab homestead")
    ]
    assert kinds == ["nfs4", None, None]


def test_machine_state_leaves_a_network_home_and_the_identity_stays(tmp_path, monkeypatch):
    for name in ("GPUBUS_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Home.locate() == (tmp_path / ".local/state/gpubus", tmp_path / ".config/gpubus")
    monkeypatch.setattr(paths, "network_file_system", lambda _: "nfs")
    monkeypatch.setattr(paths, "owned_folder", lambda folder: folder)
    home = Home.locate()
    assert (home.state.parent, home.identity) == (Path("/var/tmp"), tmp_path / ".config/gpubus")
