"""Makes a home a member of a cluster whose head is elsewhere."""

import shutil
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from gpubus.api.connection.blocking import Session
from gpubus.cluster.local import control
from gpubus.cluster.local.settings_file import Draft
from gpubus.cluster.membership.handshake import present_token
from gpubus.cluster.membership.tokens import Token
from gpubus.home.epoch_file import EpochFile
from gpubus.home.files import read_record, write_durably, write_record
from gpubus.home.keys import KeyPair, ensure_key
from gpubus.home.network import Network, credentials, keep_roster, own_network, roster_of
from gpubus.home.paths import Home, make_private
from gpubus.home.presence import all_running
from gpubus.messages.joining import Welcome
from gpubus.messages.members import PEOPLE, Member, bus_name
from gpubus.model.errors import GpubusError, InputError
from gpubus.services.client import operations

# The files and folders that belong to one cluster. Joining another moves them out of the way.
_CLUSTER_FILES = (
    "gpubus.toml",
    "network.json",
    "epoch.json",
    "head-epoch.json",
    "keys",
    "scheduler",
    "store",
    "hosts",
    "rosters",
    "backups",
    "logs",
)


class Joined(NamedTuple):
    member: Member
    set_aside: Path | None  # Where the home's earlier cluster now is.


def join(home: Home, token: Token, emulate_gpus: str | None = None) -> Joined:
    """Join the token's cluster, and save the new member's key and settings. Start no service.

    The home's settings and membership do not change unless the cluster accepts the token.
    """
    if emulate_gpus is not None and token.role != "host":
        raise InputError(f"--emulate-gpus is for a host, and this token is for a {token.role}.")
    network = own_network(home)
    in_another_cluster = network is not None and not network.cluster_id().startswith(token.cluster)
    _check_home(home, network, token, in_another_cluster=in_another_cluster)
    # The new key is kept here until the end, so that a join that is cut short can be run again.
    staged = home.state / "joining" / f"{token.keys().public.encode().hex()[:16]}.key"
    keys = ensure_key(staged)
    welcome, whereabouts = present_token(token, keys)
    set_aside = (
        _set_aside(home) if in_another_cluster or _has_stray_settings(home, network) else None
    )
    if welcome.member.role in PEOPLE:
        _become_a_user(home, welcome, keys)
        epoch_file = EpochFile.of_user(home, welcome.cluster)
    else:
        _become_a_node(home, welcome, keys, emulate_gpus)
        epoch_file = EpochFile.of_nodes(home, welcome.cluster)
    epoch_file.keep(whereabouts)
    shutil.rmtree(staged.parent)
    return Joined(welcome.member, set_aside)


def arrange_runner(home: Home) -> None:
    """Turn on the user's runner, if a host on this machine needs one to run their jobs."""
    from gpubus.services.host.accounts.runner import hosts_to_serve

    draft = Draft(home)
    if "runner" in draft.document or not home.membership.exists():
        return
    with suppress(GpubusError), closing(Session(credentials(home), patience_s=5)) as session:
        if hosts_to_serve(session.run(operations.list_hosts(session.core))):
            draft.document["runner"] = True
            write_durably(home.settings, draft.text())


def _check_home(
    home: Home, network: Network | None, token: Token, *, in_another_cluster: bool
) -> None:
    """Raise if this home cannot join, before the token is used up."""
    if network and not network.cluster and not in_another_cluster:
        raise InputError(
            "this home is the head of that cluster, and needs no token.\n"
            "Join on the other machine or account, or with another GPUBUS_HOME."
        )
    if not in_another_cluster:
        if home.settings.exists():
            Draft(home)  # This raises if the settings have a mistake.
        return
    assert network is not None
    roster = roster_of(home, bus_name(network.buses[0].vlan))
    if not network.cluster and any(member.joined for member in roster.members):
        raise InputError(
            "this home is the head of another cluster, which others have joined.\n"
            "To be in both, join with GPUBUS_HOME set to a new folder."
        )
    if all_running(home) or any(keeper.job_id for _, keeper in control.keepers(home)):
        raise GpubusError(
            "this home is running another cluster.\n"
            "Stop it with `gpubus down`, and join again: the token is still good."
        )


def _has_stray_settings(home: Home, network: Network | None) -> bool:
    """Return whether the home has settings for a head that was never started."""
    return network is None and home.settings.exists() and not Draft(home).before.joined


def _set_aside(home: Home) -> Path:
    """Move the home's earlier cluster to a folder of its own, and return that folder.

    With GPUBUS_HOME set to it, the earlier cluster opens as it was.
    """
    former = make_private(home.state / f"former-{time.strftime('%Y%m%d-%H%M%S')}")
    for path in (home.user_key, home.membership, home.member_key):
        if path.exists():
            shutil.copy(path, former)
    for path in (home.state / name for name in _CLUSTER_FILES):
        if path.exists():
            path.rename(former / path.name)
    if home.identity == home.state:
        home.membership.unlink(missing_ok=True)
    return former


def _become_a_user(home: Home, welcome: Welcome, keys: KeyPair) -> None:
    membership = Network(
        user=welcome.member.name,
        buses=welcome.buses,
        members=(welcome.member,),
        cluster=welcome.cluster,
    )
    if home.membership.exists() and read_record(home.membership, Network) != membership:
        for path in (home.membership, home.member_key):
            if path.exists():
                path.replace(path.with_name(f"{path.name}.former"))
    write_record(home.member_key, keys)
    write_record(home.membership, membership)


def _become_a_node(home: Home, welcome: Welcome, keys: KeyPair, emulate_gpus: str | None) -> None:
    """Add the new host or router to the home's keys, network and settings."""
    member = welcome.member
    network = own_network(home) or Network(user="", buses=(), members=(), cluster=welcome.cluster)
    draft = Draft(home, joined=True)
    table = draft.table(member.role, "name", member.name)
    if member.role == "router":
        table["vlans"] = list(member.vlans)
        own_buses = draft.document.get("bus", [])
        # A router that joins again after being revoked has lost the VLANs whose buses it ran.
        for at in reversed(range(len(own_buses))):
            if not welcome.roster or not welcome.roster.bus(int(own_buses[at]["vlan"])):
                del own_buses[at]
    else:
        table["vlan"] = member.vlans[0]
        if emulate_gpus is not None:
            table["emulate_gpus"] = emulate_gpus
    buses = {bus.vlan: bus for bus in (*network.buses, *welcome.buses)}
    members = {each.name: each for each in (*network.members, member)}
    write_record(home.node_key(member.name), keys)
    if welcome.roster:
        keep_roster(home, member.name, welcome.roster)
    network = network._replace(buses=tuple(buses.values()), members=tuple(members.values()))
    write_record(home.network, network)
    write_durably(home.settings, draft.text())
