"""Replays as `simulate --trace` sets them up, made in the test's own process."""

from argparse import Namespace
from typing import NamedTuple

from gpubus.cli.replays import prepare_replays
from gpubus.model.history import History
from gpubus.reports.summary import summarize
from gpubus.sim.replay.run import replay
from support.runs import events_of, history_of


class Replayed(NamedTuple):
    history: History
    notices: str

    def jobs(self):
        return list(self.history.jobs.values())

    def jcts_s(self):
        return [round(job.jct_s, 3) for job in self.jobs()]

    def hosts(self):
        return [job.places[0][0] for job in self.jobs()]

    def left_out(self):
        return {each["reason"]: each["jobs"] for each in summarize(self.history)["left_out"]}


def replayed(folder, trace, *clusters, speeds=None, queue="fifo", **options):
    """Replay a trace's text on the last of the clusters, all of which are being compared."""
    (folder / "trace.csv").write_text(trace)
    if speeds is not None:
        (folder / "speeds.csv").write_bytes(speeds.encode() if isinstance(speeds, str) else speeds)
    arguments = Namespace(
        trace=str(folder / "trace.csv"),
        columns=None,
        queue=[queue],
        speeds=None if speeds is None else folder / "speeds.csv",
        preemptible=options.get("preemptible"),
        restart_cost=options.get("restart_cost"),
    )
    ready = prepare_replays(arguments, clusters)
    cluster = ready.clusters[-1].under(queue)
    events = events_of(lambda sink: replay(ready.trace, cluster, sink, ready.behaviour))
    return Replayed(history_of(events), "\n".join(ready.notices))
