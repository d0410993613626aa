"""Who is in the cluster: invitations, joins, revocations and new VLANs."""

from gpubus.messages.frames import Body, Frame, Refused
from gpubus.messages.joining import AddVlan, Invite, Join, MemberList, Revoke, Welcome
from gpubus.messages.limits import MAX_VLAN
from gpubus.messages.members import (
    PEOPLE,
    SCHEDULER,
    BusAddress,
    Invitation,
    Member,
    Roster,
    is_name,
    is_reserved,
    member_of,
)
from gpubus.model.ages import JUMP_S, Ages
from gpubus.model.effects import Effects, answer, note
from gpubus.model.errors import no_vlan_message
from gpubus.services.scheduler.lifecycle.command_queue import CommandQueue
from gpubus.services.scheduler.lifecycle.host_commands import forget_host
from gpubus.services.scheduler.members.roster_changes import with_revoked, without_standby
from gpubus.services.scheduler.members.roster_sync import RosterSync
from gpubus.services.scheduler.state.cluster import ClusterState

MAX_MEMBERS = 5000  # With the invitations, so that a roster fits in a frame.
REMEMBER_EXPIRED_S = 86400.0  # So that a late comer is told why.
_ASK_AGAIN = "Ask the admin for a new one: gpubus invite"


class Membership:
    """Works out the new roster for each request. `RosterSync` sends it out, and then answers."""

    def __init__(
        self, state: ClusterState, roster_sync: RosterSync, commands: CommandQueue, ages: Ages
    ) -> None:
        self._ages = ages
        self._commands = commands
        self._state = state
        self._roster_sync = roster_sync

    def on_request(self, frame: Frame, now_s: float) -> Effects:
        if repeat := self._roster_sync.repeat_of(frame):
            return repeat
        match frame.body:
            case Invite() as invite:
                return self._invite(frame, invite, now_s)
            case Join() as join:
                return self._join(frame, join, now_s)
            case Revoke(name=name):
                return self._revoke(frame, name, now_s)
            case AddVlan(bus=bus):
                return self._add_vlan(frame, bus._replace(router=member_of(frame.src)), now_s)
        return Effects()

    def _invite(self, frame: Frame, invite: Invite, now_s: float) -> Effects:
        roster = self._state.roster
        (scheduler,) = roster.named(SCHEDULER)
        member = invite.member._replace(vlans=invite.member.vlans or scheduler.vlans, key="")
        if why := _why_not(member, roster):
            return answer(frame, Refused(message=why, blame="input"))
        # Another key for the same person has that person's role.
        role = next((each.role for each in roster.named(member.name)), member.role)
        invitation = Invitation(
            key=invite.key,
            member=member._replace(role=role, joined=True),
            expires_at=now_s + invite.for_s,
            made_at=now_s,
        )
        long_ago = self._ages.expiry_cutoff(REMEMBER_EXPIRED_S, now_s)
        others = [
            each
            for each in roster.invitations
            if each.key != invite.key and each.expires_at > long_ago
        ]
        roster = roster._replace(invitations=(*others, invitation))
        return self._roster_sync.change(
            roster, frame, MemberList(roster=roster), now_s, member.vlans[0]
        )

    def _join(self, frame: Frame, join: Join, now_s: float) -> Effects:
        roster = self._state.roster
        name = member_of(frame.src)
        invitation = next((i for i in roster.invitations if i.invitee().name == name), None)
        if invitation is None:
            return answer(frame, Refused(message=f"the token was revoked.\n{_ASK_AGAIN}"))
        member = invitation.member._replace(key=join.key)
        effects = Effects()
        if invitation.member.key != join.key:  # Otherwise it has joined, and missed the answer.
            if why := self._why_not_join(invitation, join, now_s):
                return answer(frame, Refused(message=why))
            used = invitation._replace(member=member)
            # A person may await several tokens. A machine's others can never be used now.
            invitations = tuple(
                used if each is invitation else each
                for each in roster.invitations
                if each is invitation or each.member.name != member.name or member.role in PEOPLE
            )
            roster = roster._replace(members=(*roster.members, member), invitations=invitations)
            effects.notes.append(note("member_joined", name=member.name, role=member.role))
        (scheduler,) = roster.named(SCHEDULER)
        buses = tuple(bus for bus in roster.buses if bus.vlan in member.vlans)
        welcome = Welcome(
            cluster=scheduler.key,
            member=member,
            buses=buses,
            roster=roster if member.role == "router" else None,
        )
        effects += self._roster_sync.change(roster, frame, welcome, now_s, member.vlans[0])
        return effects

    def _why_not_join(self, invitation: Invitation, join: Join, now_s: float) -> str | None:
        roster = self._state.roster
        if invitation.member.key:
            return f"the token has been used already, and works only once.\n{_ASK_AGAIN}"
        if now_s >= invitation.expires_at:
            return f"the token has expired.\n{_ASK_AGAIN}"
        if now_s < invitation.made_at - JUMP_S:  # Its true age is unknown.
            return f"the head's clock has been set back since the token was made.\n{_ASK_AGAIN}"
        keys = {each.key for each in roster.members} | {each.key for each in roster.invitations}
        if len(join.key) != 40 or join.key in keys or join.key in roster.revoked:
            return "the key offered is not a new one."
        for host in self._state.hosts.values():
            there = host.inventory
            if (
                host.is_live()
                and there.machine == join.machine
                and join.boot not in ("", there.boot)
            ):
                return (
                    f"this machine has the same /etc/machine-id as {host.name}, as clones do, "
                    "so jobs would look for their files on the wrong one.\n"
                    "Give it its own, or set GPUBUS_MACHINE_ID for all who use it, and join again."
                )
        return _why_not(invitation.member, roster)

    def _revoke(self, frame: Frame, name: str, now_s: float) -> Effects:
        """Remove a member and its invitations. A host is forgotten, and a user's jobs cancelled."""
        state, roster = self._state, self._state.roster
        members = tuple(m for m in roster.members if m.name != name or not m.joined)
        invitations = tuple(each for each in roster.invitations if each.member.name != name)
        if (members, invitations) == (roster.members, roster.invitations):
            return answer(frame, Refused(message=_why_not_revoke(name, roster), blame="input"))
        buses = tuple(_after_revoking(name, bus, members) for bus in roster.buses)
        effects = Effects(notes=[note("member_revoked", name=name)])
        ended = []
        if host := state.hosts.get(name):
            ended = host.job_ids()
            effects += forget_host(state, host, f"its host {name} was revoked", now_s)
        elif not any(each.name == name for each in members):
            ended = [job.id for job in state.jobs.values() if job.user == name]
            effects += self._commands.cancel_jobs_of(name, frame, now_s)
        effects += state.erase_retired(name)
        keys = [each.key for each in roster.named(name) if each.joined]
        keys += [each.key for each in roster.invitations if each.member.name == name]
        roster = with_revoked(roster, keys)._replace(
            members=members, buses=tuple(filter(None, buses)), invitations=invitations
        )
        if roster.standby and roster.standby.host == name:
            roster = without_standby(roster)
        reply = MemberList(roster=roster, ended=tuple(ended[:1000]))
        effects += self._roster_sync.change(roster, frame, reply, now_s)
        return effects

    def _add_vlan(self, frame: Frame, bus: BusAddress, now_s: float) -> Effects:
        """Add a VLAN whose bus runs beside the router that asks, or give that bus a new address."""
        roster = self._state.roster
        known = roster.bus(bus.vlan)
        if (known and known.router != bus.router) or not 1 <= bus.vlan <= MAX_VLAN:
            where = (known.router or "the head") if known else None
            message = f"VLAN {bus.vlan} has its bus on {where} already.\nChoose another id."
            return answer(frame, Refused(message=message, blame="input"))
        members = tuple(
            m._replace(vlans=(*m.vlans, bus.vlan))
            if m.name == bus.router and bus.vlan not in m.vlans
            else m
            for m in roster.members
        )
        buses = (*(each for each in roster.buses if each is not known), bus)
        roster = roster._replace(members=members, buses=buses)
        reply: Body = MemberList(roster=roster)
        return self._roster_sync.change(roster, frame, reply, now_s, frame.path[0])


def _after_revoking(name: str, bus: BusAddress, left: tuple[Member, ...]) -> BusAddress | None:
    """Return the bus, or None if its router has gone: a bus is trusted only as its router is."""
    return None if bus.router == name and not any(m.name == name for m in left) else bus


def _why_not(member: Member, roster: Roster) -> str | None:
    """Return why the member cannot be added to the roster, or None if it can."""
    name, role, vlans = member.name, member.role, member.vlans
    if not is_name(name) or is_reserved(name):
        return f"{name!r} cannot be a member's name.\nUse up to 64 letters, digits, - and _."
    if role not in (*PEOPLE, "host", "router") or (len(vlans) > 1 and role != "router"):
        return "only a router is on several VLANs.\nGive --vlan once."
    for other in roster.named(name):
        if role not in PEOPLE or other.role not in PEOPLE:
            return (
                f"the name {name} is taken, by a {other.role.replace('admin', 'user')}.\n"
                f"Choose another, or free it first: gpubus revoke {name}"
            )
    for vlan in vlans:
        if roster.bus(vlan) is None:
            return no_vlan_message(vlan)
    if len(roster.members) + len(roster.invitations) >= MAX_MEMBERS:
        return f"a cluster has {MAX_MEMBERS:,} members and invitations at most.\nRevoke some."
    return None


def _why_not_revoke(name: str, roster: Roster) -> str:
    if not (members := roster.named(name)):
        return f"no member or invitation is named {name}.\n`gpubus members` lists them."
    if members[0].role == "admin":
        return f"{name} is the admin, whose own key cannot be revoked."
    return f"{name} runs on the head.\nTake it out of gpubus.toml there, and run `gpubus restart`."
