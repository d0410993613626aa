"""Pure changes to a roster: revoking keys, ending a standby's role, and merging two rosters."""

from collections.abc import Iterable

from gpubus.messages.members import PEOPLE, Member, Roster

MAX_REVOKED = 5000  # About 200 KB, so that a roster with the most members still fits in a frame.


def with_revoked(roster: Roster, keys: Iterable[str]) -> Roster:
    """Return the roster with these keys listed as revoked. The oldest are forgotten first."""
    revoked = tuple(dict.fromkeys([*roster.revoked, *keys]))
    return roster._replace(revoked=revoked[-MAX_REVOKED:])


def without_standby(roster: Roster) -> Roster:
    if roster.standby is None:
        return roster
    return roster._replace(standby=None, standby_ended=roster.standby.since)


def has_taken_over(roster: Roster) -> bool:
    """Return whether the head's buses listen where the standby's would, so that it is the head."""
    if roster.standby is None:
        return False
    own = {bus.endpoint for bus in roster.buses if not bus.router}
    return any(bus.endpoint in own for bus in roster.standby.buses)


def merged(ours: Roster, newer: Roster) -> Roster:
    """Return one roster with the changes of both: ours, and a newer one that a holder kept.

    The two may have parted at a rollback or a takeover, so neither need have all that the other
    has. Whoever has joined either is a member, unless either has revoked their key. The head's own
    members and buses are as this head has them.
    """
    roster = with_revoked(newer._replace(revoked=ours.revoked), newer.revoked)
    revoked = set(roster.revoked)
    founders = tuple(member for member in ours.members if not member.joined)
    members = _joined_members(ours, newer, founders, revoked)
    names = {member.name for member in members}
    buses = {bus.vlan: bus for bus in (*ours.buses, *newer.buses) if bus.router in names}
    invitations = {each.key: each for each in (*ours.invitations, *newer.invitations)}
    invitations |= {each.key: each for each in ours.invitations if each.member.key}  # Used ones.
    ended = max(ours.standby_ended, newer.standby_ended)
    standbys = [
        each
        for each in (newer.standby, ours.standby)
        if each and each.since > ended and each.host in names
    ]
    roster = roster._replace(
        members=members,
        buses=tuple(buses.values()),
        invitations=tuple(each for each in invitations.values() if each.key not in revoked),
        passes=tuple({each.key: each for each in (*ours.passes, *newer.passes)}.values()),
        standby=max(standbys, key=lambda each: each.since, default=None),
        standby_ended=ended,
    )
    return roster.with_founders(founders, tuple(bus for bus in ours.buses if not bus.router))


def _joined_members(
    ours: Roster, newer: Roster, founders: tuple[Member, ...], revoked: set[str]
) -> tuple[Member, ...]:
    """Return who has joined either roster. Of two machines with one name, ours is kept."""
    left_out = revoked | {member.key for member in founders}
    by_key = {each.key: each for each in ours.members if each.joined and each.key not in left_out}
    role_of = {each.name: each.role for each in (*founders, *by_key.values())}
    for member in newer.members:
        if not member.joined or member.key in left_out:
            continue
        role = role_of.get(member.name)
        if member.key in by_key or role is None or (role in PEOPLE and member.role in PEOPLE):
            by_key[member.key] = member
    return tuple(by_key.values())
