"""The files that hold members' keys for CURVE, ZeroMQ's encryption."""

from pathlib import Path
from typing import TYPE_CHECKING

from gpubus.home.files import read_record, write_record
from gpubus.home.paths import Home
from gpubus.messages.members import bus_name
from gpubus.messages.records import Record
from gpubus.model.errors import GpubusError

if TYPE_CHECKING:
    from gpubus.home.network import Network


class KeyPair(Record, frozen=True, kw_only=True):
    """A member's two keys, each as 40 characters of Z85."""

    public: str
    secret: str

    def is_whole(self) -> bool:
        return len(self.public) == len(self.secret) == 40

    @classmethod
    def new(cls) -> "KeyPair":
        import zmq  # Here, so that the supervisor stays small.

        public, secret = zmq.curve_keypair()
        return cls(public=public.decode(), secret=secret.decode())

    @classmethod
    def of(cls, secret: bytes) -> "KeyPair":
        """Return the pair whose secret key is these 32 bytes."""
        import zmq
        from zmq.utils import z85

        text = z85.encode(secret)
        return cls(public=zmq.curve_public(text).decode(), secret=text.decode())


def read_key(path: Path) -> KeyPair:
    """Read a key file, and refuse one that other users can read."""
    keys = read_record(path, KeyPair)
    if not keys.is_whole():
        raise GpubusError(f"{path} does not hold a key.\n`gpubus restart` says how to get it back.")
    if path.stat().st_mode & 0o077:
        raise GpubusError(
            f"other users can read {path}, and its key lets them run jobs as you.\n"
            f"Make it private: chmod 600 {path}"
        )
    return keys


def key_files(home: Home, network: "Network") -> list[Path]:
    """Return the files that must hold the keys of a head's own nodes and of its admin."""
    names = [bus_name(bus.vlan) for bus in network.buses]
    names += [member.name for member in network.everyone() if member.name != network.user]
    return [*map(home.node_key, names), home.user_key]


def ensure_key(path: Path) -> KeyPair:
    """Read a key file, after making a new key if there is none."""
    if not path.exists():
        write_record(path, KeyPair.new())
    return read_key(path)
