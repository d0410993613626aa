"""The VLANs as a picture: a line for each bus, its nodes under it, and the routers between."""

from collections.abc import Iterator
from math import ceil

from gpubus.messages.members import PEOPLE
from gpubus.model.units import counted, format_size
from gpubus.reports.charts import COLOURS, Panel
from gpubus.reports.svg import text
from gpubus.views.dashboard.source import Reading, Sight

WIDTH, NODE_WIDTH, NODE_HEIGHT, ROUTER_WIDTH = 520, 100, 28, 26
MOST_NODES, MOST_ROUTERS = 16, 6


def topology(sight: Sight) -> Panel:
    routers = [each for each in sight.roster.members if each.role == "router"][:MOST_ROUTERS]
    left = ROUTER_WIDTH * len(routers) + 4
    across, parts, levels, top = (WIDTH - left) // NODE_WIDTH, [], {}, 22
    for series, (vlan, readings) in enumerate(sight.readings.items()):
        nodes, levels[vlan] = _nodes(sight, vlan), top
        parts.append(f'<path class="s{min(series, COLOURS)} bus" d="M0 {top}H{WIDTH}"/>')
        parts.append(f'<text x="{left}" y="{top - 8}">VLAN {vlan}: {_rate(readings)}</text>')
        for place, (name, state) in enumerate(nodes):
            row, column = divmod(place, across)
            parts.append(
                _node(name, state, left + column * NODE_WIDTH, top + 8 + row * NODE_HEIGHT)
            )
        top += max(ceil(len(nodes) / across) * NODE_HEIGHT + 40, 90)
    for place, router in enumerate(routers):
        legs = [levels[vlan] for vlan in router.vlans if vlan in levels]
        parts += _router(router.name, 18 + ROUTER_WIDTH * place, legs) if legs else ()
    frame = f'viewBox="0 0 {WIDTH} {max(top - 28, 40)}" role="img" aria-label="VLANs"'
    return Panel("VLANs", f"<svg {frame}>{''.join(parts)}</svg>")


def _nodes(sight: Sight, vlan: int) -> list[tuple[str, str]]:
    """Each with its state. Hosts in trouble come first, since not all may fit."""
    members = [each for each in sight.roster.members if vlan in each.vlans]
    nodes = [(str(each.role), "") for each in members if each.role in ("scheduler", "store")]
    hosts = sorted((h.state == "up", h.name, h.state) for h in sight.board.hosts if h.vlan == vlan)
    nodes += [(name, state) for _, name, state in hosts[:MOST_NODES]]
    if len(hosts) > MOST_NODES:
        nodes.append((f"{len(hosts) - MOST_NODES:,} more", "up"))
    users = {each.name for each in members if each.role in PEOPLE}
    return nodes + [(counted(len(users), "user"), "")] * bool(users)


def _rate(readings: tuple[Reading, ...]) -> str:
    if not readings:
        return "its bus does not answer"
    last = readings[-1]
    frames = counted(round(last.frames_a_second), "frame")
    return f"{frames}/s, {format_size(int(last.bytes_a_second))}/s"


def _node(name: str, state: str, x: int, y: int) -> str:
    label = name if len(name) <= 12 else f"{name[:4]}…{name[-7:]}"
    return (
        f'<g class="node {state}"><title>{text(name)} {state}</title>'
        f'<rect x="{x}" y="{y}" width="{NODE_WIDTH - 6}" height="{NODE_HEIGHT - 6}" rx="4"/>'
        f'<text x="{x + 8}" y="{y + 15}">{text(label)}</text></g>'
    )


def _router(name: str, x: int, legs: list[int]) -> Iterator[str]:
    yield f'<path class="s7 line" d="M{x} {min(legs)}V{max(legs)}"/>'
    yield from (f'<circle class="s7" cx="{x}" cy="{y}" r="5"/>' for y in legs)
    place = f"translate({x - 5} {min(legs) + 10}) rotate(-90)"
    yield f'<text transform="{place}" text-anchor="end">{text(name[:11])}</text>'
