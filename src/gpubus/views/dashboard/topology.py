"""Draws the VLANs: a horizontal line for each bus, its nodes under it, and routers between."""

from collections.abc import Iterator
from math import ceil

from gpubus.messages.members import PEOPLE
from gpubus.model.units import counted, format_size
from gpubus.reports.charts import COLOURS, Panel
from gpubus.reports.svg import text
from gpubus.views.dashboard.source import ClusterView, Reading

WIDTH = 520
NODE_WIDTH = 100
NODE_HEIGHT = 28
ROUTER_WIDTH = 26
MAX_HOSTS = 16  # On each VLAN.
MAX_ROUTERS = 6


def topology(cluster: ClusterView) -> Panel:
    routers = [each for each in cluster.roster.members if each.role == "router"][:MAX_ROUTERS]
    left = ROUTER_WIDTH * len(routers) + 4
    nodes_in_a_row = (WIDTH - left) // NODE_WIDTH
    parts: list[str] = []
    y_of_bus = {}
    top = 22
    for series, (vlan, readings) in enumerate(cluster.readings.items()):
        nodes = _nodes(cluster, vlan)
        y_of_bus[vlan] = top
        parts.append(f'<path class="s{min(series, COLOURS)} bus" d="M0 {top}H{WIDTH}"/>')
        parts.append(f'<text x="{left}" y="{top - 8}">VLAN {vlan}: {_rate(readings)}</text>')
        for place, (name, state) in enumerate(nodes):
            row, column = divmod(place, nodes_in_a_row)
            parts.append(
                _node(name, state, left + column * NODE_WIDTH, top + 8 + row * NODE_HEIGHT)
            )
        top += max(ceil(len(nodes) / nodes_in_a_row) * NODE_HEIGHT + 40, 90)
    for place, router in enumerate(routers):
        bus_ys = [y_of_bus[vlan] for vlan in router.vlans if vlan in y_of_bus]
        if bus_ys:
            parts += _router(router.name, 18 + ROUTER_WIDTH * place, bus_ys)
    frame = f'viewBox="0 0 {WIDTH} {max(top - 28, 40)}" role="img" aria-label="VLANs"'
    return Panel("VLANs", f"<svg {frame}>{''.join(parts)}</svg>")


def _nodes(cluster: ClusterView, vlan: int) -> list[tuple[str, str]]:
    """Return each node's name and state. Hosts in trouble come first, since not all may fit."""
    members = [each for each in cluster.roster.members if vlan in each.vlans]
    nodes = [(str(each.role), "") for each in members if each.role in ("scheduler", "store")]
    hosts = sorted(
        (h.state == "up", h.name, h.condition().replace(" ", "-"))
        for h in cluster.board.hosts
        if h.vlan == vlan
    )
    nodes += [(name, state) for _, name, state in hosts[:MAX_HOSTS]]
    if len(hosts) > MAX_HOSTS:
        nodes.append((f"{len(hosts) - MAX_HOSTS:,} more", "up"))
    users = {each.name for each in members if each.role in PEOPLE}
    if users:
        nodes.append((counted(len(users), "user"), ""))
    return nodes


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


def _router(name: str, x: int, bus_ys: list[int]) -> Iterator[str]:
    yield f'<path class="s7 line" d="M{x} {min(bus_ys)}V{max(bus_ys)}"/>'
    yield from (f'<circle class="s7" cx="{x}" cy="{y}" r="5"/>' for y in bus_ys)
    place = f"translate({x - 5} {min(bus_ys) + 10}) rotate(-90)"
    yield f'<text transform="{place}" text-anchor="end">{text(name[:11])}</text>'
