"""A summary in words and tables, the same for the terminal and for the page."""

from typing import NamedTuple

from gpubus.model.overruns import OVERRUN, OVERRUN_SEEN
from gpubus.model.units import counted, format_duration, format_size
from gpubus.reports.study import utilization
from gpubus.reports.summary import Summary


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[object, ...]]


def seconds(value: float | None) -> str:
    """Exact enough to compare two runs, with the everyday form beside a long one."""
    if value is None:
        return "-"
    return f"{value:.3f} s" if value < 1000 else f"{value:,.0f} s ({format_duration(value)})"


def title(summary: Summary) -> str:
    facts = [
        summary["mode"],
        *(str(summary[key]) for key in ("queue", "placement") if key in summary),
    ]
    facts += [f"seed {summary['seed']}"] if "seed" in summary else []
    facts += [format_duration(summary["duration_s"]), *["interrupted"] * summary["interrupted"]]
    return f"{summary['name']} ({', '.join(facts)})"


def headline(summary: Summary) -> dict[str, str]:
    jobs, scheduler = summary["jobs"], summary["scheduler"]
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
    hosts = [
        (name, h["slots"], h["beacons"], h["jobs"], f"{h['utilization']:.1%}")
        for name, h in summary["hosts"].items()
    ]
    clients = [
        (
            name,
            c["submitted"],
            c["completed"],
            *(seconds(c[f"{k}_s"]) for k in ("mean_jct", "max_jct", "mean_wait")),
        )
        for name, c in sorted(summary["clients"].items(), key=lambda item: -item[1]["submitted"])
    ]
    vlans = [
        (
            vlan,
            v["frames"],
            v["deliveries"],
            v["lost"],
            format_size(v["bytes"]),
            f"{v['throughput_bps']:,.0f} bit/s",
        )
        for vlan, v in summary["vlans"].items()
    ]
    routers = [
        (name, way, r["forwarded"].get(way, 0), r["refused"].get(way, 0))
        for name, r in summary["routers"].items()
        for way in sorted({*r["forwarded"], *r["refused"]})
    ]
    found = [
        Table(("host", "slots", "beacons", "jobs", "utilization"), [*hosts]),
        Table(("client", "submitted", "completed", "mean JCT", "max JCT", "mean wait"), clients),
        Table(("VLAN", "frames", "deliveries", "lost", "bytes", "throughput"), [*vlans]),
        Table(("router", "direction", "forwarded", "refused"), [*routers]),
    ]
    return [table for table in found if table.rows]
