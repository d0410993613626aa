import pytest

from gpubus.messages.files import Released
from gpubus.model.effects import Effects
from gpubus.services.host.core import HostCore
from gpubus.services.host.gates import Gates
from gpubus.services.host.leases import Spent, Steer
from gpubus.services.scheduler import silence
from gpubus.services.scheduler.attempts import unstarted
from gpubus.services.scheduler.pins import Pins
from gpubus.services.scheduler.state import ClusterState
from gpubus.sim.disks import MemoryJournal
from gpubus.sim.faults.judge import Violation
from gpubus.sim.faults.trial import try_seed


@pytest.mark.parametrize("first", range(0, 180, 60))
def test_no_fault_breaks_a_promise(first):
    runs = [try_seed(seed) for seed in range(first, first + 60)]
    seen = {kind for counts in runs for kind in +counts}
    assert seen >= {"succeeded", "failed", "cancelled", "lost", "crashes", "cuts", "reboots"}
    assert seen >= {"ranks started", "failed over", "requeued"}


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

    patch(silence, "lose_jobs", requeue)


def plant_no_idempotency_key(patch):
    patch(MemoryJournal, "job_id_of", lambda self, user, key: None)


def plant_end_reported_once(patch):
    def drop_reports(effects):
        effects.send = [send for send in effects.send if not hasattr(send.body, "outcome")]

    patch(HostCore, "_on_time", without(HostCore._on_time, drop_reports))


def plant_failover_does_not_wait(patch):
    patch(silence, "fence_s", lambda job: job.term_s)


def plant_ranks_do_not_wait(patch):
    patch(Gates, "shut", lambda self, lease, rank: [Steer(lease, 1, go=True)])


def plant_needed_snapshots_are_released(patch):
    patch(Pins, "release", lambda self, request: Released(request.snapshots))


@pytest.mark.parametrize(
    "plant",
    [
        plant_grant_not_journalled,
        plant_host_forgets_lease_numbers,
        plant_silence_requeues,
        plant_no_idempotency_key,
        plant_end_reported_once,
        plant_failover_does_not_wait,
        plant_ranks_do_not_wait,
        plant_needed_snapshots_are_released,
    ],
)
def test_a_planted_bug_is_found_and_its_seed_named(plant, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(Violation, match=r"seed \d+") as found:
        for seed in range(100):
            try_seed(seed)
    assert isinstance(found.value.__cause__, Violation), "a check must find it, not a crash"
    print(found.value)
