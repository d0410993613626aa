"""Puts a run's summary into words and tables, the same for the terminal and for the page."""

from typing import NamedTuple

from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN
from gpubus.model.units import counted, format_duration, format_size
from gpubus.reports.summary import Summary, utilization

NO_MODEL = "unnamed"  # What is shown for GPUs of no known model.


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[object, ...]]


def seconds(value: float | None) -> str:
    """Format a time exactly enough to compare two runs. A long one also gets its everyday form."""
    if value is None:
        return "-"
    return f"{value:.3f} s" if value < 1000 else f"{value:,.0f} s ({format_duration(value)})"


def title(summary: Summary) -> str:
    facts = [summary["mode"]]
    facts += [str(summary[key]) for key in ("queue", "placement") if key in summary]
    if "seed" in summary:
        facts.append(f"seed {summary['seed']}")
    facts.append(format_duration(summary["duration_s"]))
    if summary["interrupted"]:
        facts.append("interrupted")
    return f"{summary['name']} ({', '.join(facts)})"


def headline(summary: Summary) -> dict[str, str]:
    """Return the figures at the top of a report, by label."""
    jobs = summary["jobs"]
    scheduler = summary["scheduler"]
    return {
        "completed": f"{jobs['completed']:,} of {jobs['submitted']:,}",
        "mean JCT": seconds(jobs["mean_jct_s"]),
        "p99 JCT": seconds(jobs["p99_jct_s"]),
        "mean wait": seconds(jobs["mean_wait_s"]),
        "makespan": seconds(jobs["makespan_s"]),
        "utilization": f"{utilization(summary):.1%}",
        "mean queue": f"{scheduler['mean_queue']:,.2f} (max {scheduler['max_queue']:,})",
        "mean hosts": f"{scheduler['mean_hosts']:,.2f}",
    }


def warnings(summary: Summary) -> list[str]:
    lines = []
    for each in summary["left_out"]:
        where = f" (first on line {each['first_line']:,})" if each["first_line"] else ""
        lines.append(f"{counted(each['jobs'], 'job')} left out: {each['reason']}{where}.")
    if count := summary["overruns"]["worker"]:
        advice = "If that is many, put fewer workers on a GPU, or add GPUs."
        lines.append(
            f"{OVERRUN} {counted(count, 'job')} computed for longer than the budget. {advice}"
        )
    if count := summary["overruns"]["receiver"]:
        lines.append(
            f"{OVERRUN_SEEN} {counted(count, 'result')} came later than budget and link explain."
        )
    return lines


def tables(summary: Summary) -> list[Table]:
    """Return the tables of models, hosts, clients, VLANs and routers, less any that is empty."""
    every = (make(summary) for make in (_models, _hosts, _clients, _vlans, _routers))
    return [table for table in every if table.rows]


def _models(summary: Summary) -> Table:
    return Table(
        header=("model", "slots", "jobs", "utilization"),
        rows=[
            (name or NO_MODEL, model["slots"], model["jobs"], f"{model['utilization']:.1%}")
            for name, model in summary.get("models", {}).items()
        ],
    )


def _hosts(summary: Summary) -> Table:
    return Table(
        header=("host", "slots", "beacons", "jobs", "utilization"),
        rows=[
            (name, host["slots"], host["beacons"], host["jobs"], f"{host['utilization']:.1%}")
            for name, host in summary["hosts"].items()
        ],
    )


def _clients(summary: Summary) -> Table:
    clients = summary["clients"]
    rows: list[tuple[object, ...]] = []
    for name in sorted(clients, key=lambda name: -clients[name]["submitted"]):
        client = clients[name]
        times = [seconds(client[key]) for key in ("mean_jct_s", "max_jct_s", "mean_wait_s")]
        rows.append((name, client["submitted"], client["completed"], *times))
    return Table(("client", "submitted", "completed", "mean JCT", "max JCT", "mean wait"), rows)


def _vlans(summary: Summary) -> Table:
    rows: list[tuple[object, ...]] = []
    for vlan_id, vlan in summary["vlans"].items():
        size = format_size(vlan["bytes"])
        throughput = f"{vlan['throughput_bps']:,.0f} bit/s"
        rows.append((vlan_id, vlan["frames"], vlan["deliveries"], vlan["lost"], size, throughput))
    return Table(("VLAN", "frames", "deliveries", "lost", "bytes", "throughput"), rows)


def _routers(summary: Summary) -> Table:
    return Table(
        header=("router", "direction", "forwarded", "refused"),
        rows=[
            (name, way, router["forwarded"].get(way, 0), router["refused"].get(way, 0))
            for name, router in summary["routers"].items()
            for way in sorted({*router["forwarded"], *router["refused"]})
        ],
    )
