"""The fault simulation's rollbacks, lost ledgers and takeovers."""

import pytest

from gpubus.bus.follower import Follower
from gpubus.bus.headship import Headship
from gpubus.services.host.leases.intake import Intake
from gpubus.services.scheduler.members import roster_sync
from gpubus.services.scheduler.recovery import job_ids
from gpubus.services.scheduler.recovery.histories import HostHistory
from gpubus.services.scheduler.state.doubts import Suspects
from gpubus.sim.faults.seeds import try_seed
from gpubus.sim.faults.violations import Violation


@pytest.mark.system
def test_no_disaster_breaks_a_promise():
    runs = [try_seed(seed, "disasters") for seed in range(40)]
    seen = {kind for counts in runs for kind in +counts}
    assert seen >= {"restores", "homes copied back", "journals copied back", "revocations kept"}
    assert seen >= {"found in a history", "held in doubt", "lost in a rollback"}
    assert seen >= {"takeovers", "old heads that were only cut off", "heads fenced"}
    assert seen >= {"jobs that ran as a ledger was lost", "crashes", "cuts", "reboots"}


def test_a_seed_repeats_exactly():
    assert try_seed(2) == try_seed(2, "disasters")


def plant_no_job_is_held_in_doubt(patch):
    patch(Suspects, "doubt_about", lambda self, spec: None)


def plant_ids_go_on_from_the_highest_heard(patch):
    patch(job_ids, "last_id_after", lambda record: record.highest_id)


def plant_newer_rosters_are_not_merged(patch):
    patch(roster_sync, "merged", lambda ours, newer: ours)


def plant_gpus_are_offered_while_strays_run(patch):
    patch(Intake, "on_strays_sampled", lambda self, pids: None)


def plant_a_new_ledger_passes_for_a_whole_history(patch):
    patch(HostHistory, "gap", lambda self: None)


def plant_members_keep_no_epoch(patch):
    learn = Follower.learn

    def learn_all_but_the_epoch(self, answer, address):
        return learn(self, answer._replace(epoch=None), address)

    patch(Follower, "learn", learn_all_but_the_epoch)


def plant_a_head_ignores_a_newer_epoch(patch):
    patch(Headship, "hear", lambda self, shown: False)


# Each bug, with a seed that shows it and how. The cores may change, so later seeds are tried.
PLANTS = {
    plant_no_job_is_held_in_doubt: (3, "twice|again|too often"),
    plant_ids_go_on_from_the_highest_heard: (6, "was reused"),
    plant_newer_rosters_are_not_merged: (38, "is a member again"),
    plant_gpus_are_offered_while_strays_run: (17, "overfills a GPU|first copy was alive"),
    plant_a_new_ledger_passes_for_a_whole_history: (53, "twice|again|too often"),
    plant_members_keep_no_epoch: (5, "went back to an old head"),
    plant_a_head_ignores_a_newer_epoch: (2, "never fenced"),
}


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_bug_is_found_and_its_seed_named(plant, monkeypatch):
    first, how = PLANTS[plant]
    plant(monkeypatch.setattr)
    with pytest.raises(Violation, match=rf"seed \d+ .*({how})") as found:
        for seed in range(first, first + 400):
            try_seed(seed, "disasters")
    print(found.value)
