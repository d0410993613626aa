"""Where a standby would have the head's buses listen."""

import socket

import pytest

from gpubus.home.addresses import parse_address
from gpubus.messages.members import BusAddress, Listen, Roster
from gpubus.model.errors import InputError
from gpubus.services.host.standby import bus_addresses
from gpubus.services.host.standby.bus_addresses import pick_buses

HERE = "10.0.1.2"


def bus(vlan, port, host="10.0.1.1", **fields):
    endpoint, publish = (f"tcp://{host}:{each}" for each in (port, port + 1))
    return BusAddress(vlan=vlan, endpoint=endpoint, publish_endpoint=publish, key="k", **fields)


ROSTER = Roster(buses=(bus(10, 7400), bus(20, 7500), bus(30, 7600, router="gate")))


@pytest.fixture
def busy(monkeypatch):
    """The ports in use on a made-up machine, whose one outward address is HERE."""
    ports = set()

    def can_bind(host, port):
        return host in ("", HERE, "127.0.0.1") and port not in ports

    monkeypatch.setattr(bus_addresses, "_can_bind", can_bind)
    return ports


def test_the_heads_ports_are_taken_if_they_are_free_and_kept_once_they_are_picked(busy):
    assert pick_buses(ROSTER, (), (), HERE) == (bus(10, 7400, HERE), bus(20, 7500, HERE))
    busy.add(7401)
    picked = pick_buses(ROSTER, (), (), HERE)
    assert parse_address(picked[0].endpoint).port in bus_addresses.SPARE_PORTS
    assert pick_buses(ROSTER, (), picked, HERE) == picked


def test_listen_chooses_for_one_vlan_or_for_all(busy):
    everywhere = [Listen(address="0.0.0.0:8000")]
    assert pick_buses(ROSTER, everywhere, (), HERE) == (bus(10, 8000, HERE), bus(20, 8002, HERE))
    for_one = [Listen(address=f"{HERE}:9000", vlan=20)]
    assert pick_buses(ROSTER, for_one, (), HERE) == (bus(10, 7400, HERE), bus(20, 9000, HERE))


@pytest.mark.parametrize(
    ("address", "why"),
    [
        ("10.0.1.9", "not an address of the standby"),
        ("127.0.0.1", "no other machine could reach"),
        (f"{HERE}:8000", "one is not free"),
    ],
)
def test_an_address_that_would_not_work_is_refused(busy, address, why):
    busy.add(8001)
    with pytest.raises(InputError, match=why):
        pick_buses(ROSTER, [Listen(address=address)], (), HERE)


def test_a_port_that_is_really_in_use_is_passed_over():
    with socket.create_server(("127.0.0.1", 0)) as server:
        heads = bus(10, server.getsockname()[1], "127.0.0.1")
        (picked,) = pick_buses(Roster(buses=(heads,)), (), (), "127.0.0.1")
    assert picked.endpoint != heads.endpoint
