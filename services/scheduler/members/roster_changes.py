"""Pure changes to a roster: revoking keys, ending a standby's role, and merging two rosters."""

from collections.abc import Iterable

from gpubus.messages.members import Roster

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
    """Return a newer roster that a holder kept, with what only this head can know put back in.

    That is the head's own members and buses, and whatever it has revoked or ended since its journal
    was rolled back. A roster that crossed a router of release 0.3 has lost its standby and its
    revoked keys, so the absence of either means nothing.
    """
    roster = newer.with_founders(
        tuple(member for member in ours.members if not member.joined),
        tuple(bus for bus in ours.buses if not bus.router),
    )
    roster = with_revoked(roster._replace(revoked=ours.revoked), newer.revoked)
    revoked = set(roster.revoked)
    own_keys = {member.key for member in ours.members if not member.joined}
    members = tuple(
        member
        for member in roster.members
        if not member.joined or (member.key not in revoked and member.key not in own_keys)
    )
    names = {member.name for member in members}
    ended = max(ours.standby_ended, newer.standby_ended)
    standbys = [
        each
        for each in (newer.standby, ours.standby)
        if each and each.since > ended and each.host in names
    ]
    return roster._replace(
        members=members,
        buses=tuple(bus for bus in roster.buses if not bus.router or bus.router in names),
        invitations=tuple(each for each in roster.invitations if each.key not in revoked),
        standby=max(standbys, key=lambda each: each.since, default=None),
        standby_ended=ended,
    )
