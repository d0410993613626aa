"""Asks the Store, every live host and the scheduler to delete what ended jobs have left."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from gpubus.bus.calls import Operation, answer_of
from gpubus.messages.files import ListOutputs, Prune, Pruned
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.members import SCHEDULER, STORE
from gpubus.model.errors import GpubusError
from gpubus.model.ranges import merged
from gpubus.services.client.core import ClientCore
from gpubus.services.client.operations import list_hosts, list_jobs

PROBE_S = 2.5
PATIENCE_S = 300.0  # Deleting a large environment takes a while.


class Report(NamedTuple):
    """What a prune did, in all."""

    pruned: Pruned
    silent: list[str]  # The hosts that did not answer.
    failed: list[str]  # An error's message for each node that answered and failed.
    needed: list[int]  # Of the jobs whose outputs were kept, those that an unfinished job needs.


def prune(core: ClientCore, request: Prune) -> Operation[Report]:
    hosts = yield from list_hosts(core)
    live = yield from _answering(core, [host.name for host in hosts if host.state != "silent"])
    unfinished = yield from list_jobs(core, Selection(user=request.user, unfinished=True))
    request = sparing(request, unfinished)
    answers: list[Pruned] = []
    failed = []
    # The hosts go first, since one may have filled the disk on which the Store must write. The
    # scheduler goes last, so that it can keep the records of jobs whose outputs were kept.
    for nodes in (live, [STORE], [SCHEDULER]):
        request = request._replace(spare=tuple(n for each in answers for n in each.unfetched))
        for call in [core.ask(node, request, PATIENCE_S) for node in nodes]:
            yield call.is_answered
            try:
                answers.append(answer_of(call, Pruned))
            except GpubusError as error:
                failed.append(str(error))
    total = Pruned(
        freed_bytes=sum(each.freed_bytes for each in answers),
        jobs=sum(each.jobs for each in answers),
        unfetched=tuple(sorted({job_id for each in answers for job_id in each.unfetched})),
    )
    needed = [n for n in total.unfetched if any(low <= n <= high for low, high in request.needed)]
    silent = [host.name for host in hosts if host.name not in live]
    return Report(pruned=total, silent=silent, failed=failed, needed=needed)


def sparing(request: Prune, unfinished: Sequence[Job]) -> Prune:
    """Return the request with the jobs whose folders these unfinished jobs need.

    A host cannot tell that by itself. It sees no difference between a job that was cancelled and
    one that was preempted, or between a last attempt and one that will be retried.
    """
    needed = {each for job in unfinished for entry in job.spec.inputs for each in entry.jobs}
    needed.update((job.spec.resumes, job.spec.resumes) for job in unfinished if job.spec.resumes)
    may_go_on = (job.id for job in unfinished if job.spec.preemptible or job.spec.retries)
    resumable = tuple(may_go_on) if request.unfetched else None
    return request._replace(needed=merged(needed), resumable=resumable)


def _answering(core: ClientCore, hosts: list[str]) -> Operation[list[str]]:
    """Return the hosts that answer now. One that has just gone is not yet listed as silent.

    Any answer will do, so each gets a request that it quickly refuses.
    """
    probes = [core.ask(host, ListOutputs(job_id=0, user="", attempt=0), PROBE_S) for host in hosts]
    yield lambda: all(probe.is_answered() for probe in probes)
    return [probe.send.dst for probe in probes if probe.answered_s < inf]
