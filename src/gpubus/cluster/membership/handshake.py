"""Presents a token to its cluster, and names the cause when that fails.

It takes three steps, so that each failure can be told from the others: a plain TCP connection to
the bus, a greeting under the token's key, and the request to the scheduler.
"""

import errno
import socket
from contextlib import closing

from zmq.utils import z85

from gpubus.api.connection.blocking import Session
from gpubus.bus.calls import call
from gpubus.cluster.membership.tokens import Token
from gpubus.home import addresses
from gpubus.home.keys import KeyPair
from gpubus.home.machine import boot_id, machine_id
from gpubus.home.network import Credentials, Network
from gpubus.messages.epochs import Whereabouts
from gpubus.messages.frames import Ack, Hello
from gpubus.messages.joining import Join, Welcome
from gpubus.messages.members import BUS, SCHEDULER, BusAddress, Invitation, Member
from gpubus.model.errors import Unreachable

CONNECT_S = 5.0
GREETING_S = 4.0
ANSWER_S = 15.0
_RELISTEN = "Have its bus listen on an address that this machine reaches, and get a new token."


def present_token(token: Token, keys: KeyPair) -> tuple[Welcome, Whereabouts]:
    """Ask the cluster to admit the public half of `keys`, and return its welcome.

    The second value is what the bus said of the head and its standby.
    With the same keys it is safe to repeat.
    """
    _check_reachable(token)
    invitee = Invitation(
        key=token.keys().public,
        member=Member(name="", role="invitee", vlans=(token.vlan,)),
        expires_at=0,
    ).invitee()
    bus = BusAddress(
        vlan=token.vlan,
        endpoint=token.endpoint,
        publish_endpoint="",
        key=z85.encode(token.bus_key).decode(),
    )
    network = Network(user="", buses=(bus,), members=())
    with closing(Session(Credentials(network, invitee, token.keys()))) as session:
        try:
            session.run(call(session.core, BUS, Hello(), Ack, GREETING_S))
        except Unreachable:
            raise _why_not_admitted(token, session) from None
        join = Join(key=keys.public, machine=machine_id(), boot=boot_id())
        try:
            welcome = session.run(call(session.core, SCHEDULER, join, Welcome, ANSWER_S))
        except Unreachable:
            raise Unreachable(
                f"the bus at {token.endpoint} took the token, but the scheduler does not answer.\n"
                "The head, or a router on the way, is down. Run the same command when it is back."
            ) from None
        return welcome, session.whereabouts()


def _check_reachable(token: Token) -> None:
    address = addresses.parse_address(token.endpoint)
    try:
        socket.create_connection((addresses.numeric(address.host), address.port), CONNECT_S).close()
    except (socket.gaierror, socket.herror):
        why = f"the address is wrong: the name {address.host} does not resolve here.\n{_RELISTEN}"
    except TimeoutError:
        why = (
            f"a firewall is dropping the packets: {address} gave no answer in {CONNECT_S:g} s.\n"
            f"Open TCP port {address.port} on that machine and on the way, and check that it is on."
        )
    except OSError as error:
        why = _why_not_connected(address, error)
    else:
        return
    raise Unreachable(f"cannot join, because {why}")


def _why_not_connected(address: addresses.Address, error: OSError) -> str:
    if address.is_loopback():
        return (
            f"the address is wrong, or the cluster is down: nothing answers at {address}, and that "
            "means only this machine.\nIf the head is another, run `gpubus up --listen ADDRESS` "
            "there, and get a new token."
        )
    if error.errno == errno.ECONNREFUSED:
        return (
            f"nothing listens at the address {address}.\n"
            "Check `gpubus status` there. If its bus is running, a firewall is rejecting the port."
        )
    if error.errno in (errno.EACCES, errno.EPERM):
        return f"a firewall forbids connections to {address}.\nOpen TCP port {address.port}."
    return (
        f"the address {address} cannot be reached from here: {error.strerror}.\n"
        "If this machine is on another network, it needs a token for a VLAN whose bus is there. "
        "Otherwise check that that machine is on, and that no firewall rejects the port."
    )


def _why_not_admitted(token: Token, session: Session) -> Unreachable:
    if session.trouble_cause() == "key_refused":
        why = (
            "the bus does not know this token. It has expired or was revoked, or the bus has "
            "been cut off from the head since it was made.\nAsk the admin for a new one."
        )
    elif session.trouble_cause() == "version":
        diagnosis = session.diagnosis()
        why = f"the versions differ: {diagnosis}.\nInstall the head's version of gpubus here."
    else:
        why = (
            f"the address is wrong: what answers at {token.endpoint} is not the bus that the "
            "token is for.\nIf the cluster was set up afresh, ask the admin for a new token."
        )
    return Unreachable(f"cannot join, because {why}")
