import pytest

from gpubus.messages.files import Released, SnapshotId
from gpubus.model.effects import Effects
from gpubus.services.host.core import HostCore
from gpubus.services.host.gpus.slots import GpuSlots as HostsRoom
from gpubus.services.host.leases.gates import Gates
from gpubus.services.host.records import Spent, UpdateGate
from gpubus.services.scheduler.admission import notify
from gpubus.services.scheduler.admission.snapshot_pins import SnapshotPins
from gpubus.services.scheduler.capacity.free import Capacity
from gpubus.services.scheduler.capacity.shape import Shape
from gpubus.services.scheduler.files import checkpoints
from gpubus.services.scheduler.lifecycle import liveness, outcomes
from gpubus.services.scheduler.queue.dependencies import Gate
from gpubus.services.scheduler.queue.job_queue import JobQueue
from gpubus.services.scheduler.state import file_uses, sources
from gpubus.services.scheduler.state.attempts import after_an_attempt, unstarted
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.sim.disks import MemoryJournal
from gpubus.sim.faults.seeds import try_seed
from gpubus.sim.faults.violations import Violation


@pytest.mark.system
def test_no_fault_breaks_a_promise():
    runs = [try_seed(seed, "ordinary") for seed in range(45)]
    seen = {kind for counts in runs for kind in +counts}
    assert seen >= {"succeeded", "failed", "cancelled", "lost", "crashes", "cuts", "reboots"}
    assert seen >= {"ranks started", "failed over", "requeued", "granted ahead"}
    assert seen >= {"retried", "preempted", "resumed", "shared a GPU", "waited for another"}
    assert seen >= {"runners stopped", "handed back", "notices", "old hosts", "builds"}
    assert seen >= {"started with inputs", "started with data", "resumed another", "moved"}
    assert seen >= {"checkpoints", "copies discarded", "folders pruned"}


def test_a_gang_that_could_never_start_again_on_an_old_host_gives_up_its_folder_there():
    counts = try_seed(952, "ordinary")  # Two of the gang's ranks come to share that host's one GPU.
    assert counts["old hosts"] and counts["retried"]


def without(method, edit):
    def broken(*arguments):
        effects = method(*arguments)
        edit(effects)
        return effects

    return broken


def plant_grant_not_journalled(patch):
    patch(
        ClusterState, "grant", without(ClusterState.grant, lambda effects: effects.persist.clear())
    )


def plant_host_forgets_lease_numbers(patch):
    patch(Spent, "has", lambda self, number: False)


def plant_silence_requeues(patch):
    def requeue(state, host, why, now_s):
        jobs = [state.jobs[job_id] for job_id in host.job_ids()]
        return state.requeue(jobs[0], unstarted(jobs[0]), why, now_s) if jobs else Effects()

    patch(liveness, "lose_jobs", requeue)


def plant_no_idempotency_key(patch):
    patch(MemoryJournal, "job_id_of", lambda self, user, key: None)


def plant_end_reported_once(patch):
    def drop_reports(effects):
        effects.send = [send for send in effects.send if not hasattr(send.body, "outcome")]

    patch(HostCore, "_on_time", without(HostCore._on_time, drop_reports))


def plant_failover_does_not_wait(patch):
    patch(liveness, "fence_s", lambda job: job.term_s)


def plant_ranks_do_not_wait(patch):
    patch(Gates, "shut", lambda self, lease, rank: [UpdateGate(lease=lease, port=1, go=True)])


def plant_needed_snapshots_are_released(patch):
    patch(
        SnapshotPins,
        "release",
        lambda self, request, being_pinned: Released(snapshots=request.snapshots),
    )


def plant_preemption_does_not_wait(patch):
    def preempt(state, job, for_id, now_s):
        return state.requeue(job, after_an_attempt(job, "preempted", now_s), None, now_s)

    patch(ClusterState, "preempt", preempt)


def plant_failures_are_not_counted(patch):
    counting = outcomes._next_attempt
    patch(outcomes, "_next_attempt", lambda job, *rest: counting(job._replace(failures=0), *rest))


def plant_any_end_releases_a_dependant(patch):
    patch(Gate, "hear_of", lambda self, ended: self.pending.discard(ended.id))


def plant_shares_are_not_counted(patch):
    patch(Capacity, "gpus_for", lambda self, shape: list(self.whole_gpus or self.gpus))
    patch(HostsRoom, "fits", lambda self, lease: True)


def plant_only_jobs_with_limits_wait_for_a_runner(patch):
    shape_of = JobQueue.shape_of

    def without_the_runner(queue, job):
        return shape_of(queue, job) if job.spec.snapshot else Shape.of(job, is_away=False)

    patch(JobQueue, "shape_of", without_the_runner)


def plant_notices_keep_their_jobs_host(patch):
    patch(notify._Places, "best_for", lambda self, spec, queued_at: spec)


def plant_fenced_attempts_commit(patch):
    patch(checkpoints, "_is_cut_off", lambda job, host, attempt: False)


def plant_a_moved_job_starts_empty(patch):
    patch(sources, "_hosts_of", lambda ranks, earlier_hosts: [])


def plant_data_sets_are_not_pinned(patch):
    patch(file_uses, "_given_to", lambda job: [SnapshotId(user=job.user, root=job.spec.snapshot)])


def plant_copies_are_not_discarded(patch):
    patch(file_uses.FileUses, "_note_served", lambda self, before, after: None)


# Each bug, with a seed that shows it. The cores may change, so later seeds are tried.
FIRST_SEEDS = {
    plant_grant_not_journalled: 4,
    plant_host_forgets_lease_numbers: 0,
    plant_silence_requeues: 0,
    plant_no_idempotency_key: 0,
    plant_end_reported_once: 0,
    plant_failover_does_not_wait: 97,
    plant_ranks_do_not_wait: 5,
    plant_needed_snapshots_are_released: 0,
    plant_preemption_does_not_wait: 3,
    plant_failures_are_not_counted: 9,
    plant_any_end_releases_a_dependant: 10,
    plant_shares_are_not_counted: 0,
    plant_only_jobs_with_limits_wait_for_a_runner: 49,
    plant_notices_keep_their_jobs_host: 30,
    plant_fenced_attempts_commit: 65,
    plant_a_moved_job_starts_empty: 2,
    plant_data_sets_are_not_pinned: 1,
    plant_copies_are_not_discarded: 1,
}


@pytest.mark.parametrize("plant", FIRST_SEEDS)
def test_a_planted_bug_is_found_and_its_seed_named(plant, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(Violation, match=r"seed \d+") as found:
        for seed in range(FIRST_SEEDS[plant], FIRST_SEEDS[plant] + 400):
            try_seed(seed, "ordinary")
    assert isinstance(found.value.__cause__, Violation), "a check must find it, not a crash"
    print(found.value)
