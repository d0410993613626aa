"""Network addresses: as people type them, and as this machine has them."""

import fcntl
import ipaddress
import re
import socket
from typing import NamedTuple

from gpubus.model.errors import InputError

LOOPBACK = "127.0.0.1"
WILDCARDS = ("0.0.0.0", "::")
_SIOCGIFADDR = 0x8915


class Address(NamedTuple):
    host: str
    port: int | None = None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    def endpoint(self) -> str:
        return f"tcp://{self}"

    def is_loopback(self) -> bool:
        return self.host.startswith("127.") or self.host in ("::1", "localhost")


def parse_address(value: object) -> Address:
    """From HOST, HOST:PORT or [IPV6]:PORT, with or without tcp://."""
    text = str(value).strip().lower().removeprefix("tcp://")
    if text.count(":") > 1 and not text.startswith("["):
        text = f"[{text}]"
    match = re.fullmatch(
        r"(?:\[([0-9a-f:.]{2,45})\]|([\w.-]{0,253})|\*)(?::([0-9]{1,5}))?", text, re.A
    )
    host = (match[1] or match[2] or WILDCARDS[0]) if match else ""
    if not text or not match or not _is_host(host) or not 0 < int(match[3] or 1) < 65535:
        raise InputError(
            f"{value!r} is not an address.\n"
            "Write it as 10.0.1.5, 10.0.1.5:7400 or box1.lab; 0.0.0.0 means every interface."
        )
    return Address(host, int(match[3]) if match[3] else None)


def _is_host(host: str) -> bool:
    if ":" not in host and not host.replace(".", "").isdigit():
        return all(0 < len(label) < 64 for label in host.removesuffix(".").split("."))
    try:
        return bool(ipaddress.ip_address(host).version)
    except ValueError:
        return False


def numeric(host: str) -> str:
    """Raises OSError for a name that does not resolve. ZeroMQ takes names as IPv4 only."""
    return host if ":" in host else socket.gethostbyname(host)


def towards(peer: Address) -> str | None:
    """The address from which this machine would reach that one. Nothing is sent."""
    family = socket.AF_INET6 if ":" in peer.host else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer.host, peer.port or 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def interfaces() -> dict[str, str]:
    """This Linux machine's addresses, each with its interface."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
            except OSError:  # It has no IPv4 address.
                continue
            found[socket.inet_ntoa(answer[20:24])] = name
    for fields in _table("/proc/net/if_inet6"):
        found[str(ipaddress.IPv6Address(int(fields[0], 16)))] = fields[-1]
    return found


def main_address() -> str | None:
    """That of the default route's interface, or else the first that is not loopback."""
    default = [fields[0] for fields in _table("/proc/net/route") if fields[1] == "00000000"]
    outward = [
        (a, name) for a, name in interfaces().items() if not a.startswith("127.") and "." in a
    ]
    return min(outward, key=lambda item: item[1] not in default, default=(None,))[0]


def _table(path: str) -> list[list[str]]:
    try:
        with open(path) as file:
            return [line.split() for line in file]
    except OSError:
        return []
