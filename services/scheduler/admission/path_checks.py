"""Asks the hosts which paths they have: those that jobs need, and the shared ones."""

from collections.abc import Iterable
from math import inf

from gpubus.messages.frames import CheckPaths, PathsSeen
from gpubus.model.effects import Effects, Send
from gpubus.services.scheduler.capacity.host import Host, PathReport
from gpubus.services.scheduler.state.cluster import ClusterState

ASK_EVERY_S = 2.0
PATHS_IN_A_FRAME = 200


class PathChecks:
    """Keeps each host's `paths` up to date, for as long as any job depends on them."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._ask_at_s = -inf

    def on_answer(self, host_name: str, seen: PathsSeen, now_s: float) -> None:
        if host := self._state.hosts.get(host_name):
            reports = {each.path: PathReport(each.proof, now_s) for each in seen.paths}
            host.on_paths({**host.paths, **reports})

    def ask_for(self, paths: tuple[bytes, ...], since_s: float) -> list[Send]:
        """Return the questions for a new job's paths.

        A live host is asked unless it is known to have each path, or has denied it since `since_s`.
        """
        self._ask_at_s = min(self._ask_at_s, since_s + ASK_EVERY_S)

        def has_told(host: Host, path: bytes) -> bool:
            report = host.paths.get(path)
            return report is not None and (report.proof is not None or report.at_s >= since_s)

        live = (host for host in self._state.hosts.values() if host.is_live())
        to_ask = [host for host in live if not all(has_told(host, path) for path in paths)]
        return _questions(to_ask, paths)

    def keep_fresh(self, now_s: float) -> Effects:
        """Ask again about the paths of the jobs that may need another host. Forget the rest.

        Those are the queued jobs, the gangs that may grow, and the running jobs that may move.
        """
        state, queue = self._state, self._state.queue
        of_movable = state.moving.paths if state.may_move_jobs() else {}
        if queue.take_new_paths() or of_movable:
            self._ask_at_s = min(self._ask_at_s, now_s + ASK_EVERY_S)
        if now_s < self._ask_at_s:
            return Effects(wake_at_s=self._ask_at_s)
        gangs = (state.jobs[job_id] for job_id in state.elastic_gangs)
        shapes = (*queue.shapes, *map(queue.shape_of, (*gangs, *queue.aside.values())))
        wanted = {path for each in shapes if each.constraints for path in each.constraints.paths()}
        wanted.update(*of_movable.values())
        hosts = state.hosts.values()
        for host in hosts:
            kept = {
                path: report
                for path, report in host.paths.items()
                if path in wanted or now_s - report.at_s < ASK_EVERY_S
            }
            host.on_paths(kept)
        is_busy = wanted or any(host.paths for host in hosts)
        self._ask_at_s = now_s + ASK_EVERY_S if is_busy else inf
        questions = _questions([host for host in hosts if host.is_live()], tuple(sorted(wanted)))
        return Effects(send=questions, wake_at_s=self._ask_at_s)


def _questions(hosts: Iterable[Host], paths: tuple[bytes, ...]) -> list[Send]:
    return [
        Send(host.name, CheckPaths(paths=paths[at : at + PATHS_IN_A_FRAME]))
        for host in hosts
        for at in range(0, len(paths), PATHS_IN_A_FRAME)
    ]
