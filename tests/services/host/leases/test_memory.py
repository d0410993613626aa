"""The host's core, with jobs that keep within their --memory, pass it, or gave none."""

import pytest

from gpubus.messages import frames
from gpubus.messages.jobs import Lease
from gpubus.messages.outcomes import Outcome, Start, Usage
from gpubus.messages.specs import JobSpec
from gpubus.services.host import records
from gpubus.services.host.core import HostCore
from gpubus.services.host.records import AmendJob, JobMemory, MemoryRoom, MemorySampled, StopJob
from support.bench import SUCCESS, bodies, inventory
from support.hostbench import HostBench, from_scheduler

MIB = 2**20
TOTAL_MIB = 1000
STOPPED = Outcome(cause="cancelled", exit_code=143, signal="SIGTERM")
KILLED = Outcome(cause="exited", exit_code=137, signal="SIGKILL", oom_kill="own")


class Box(HostBench):
    """Sizes are in MiB. `scores` has what the workshop was last told of each job."""

    def __init__(self, path, offered_mib=TOTAL_MIB):
        self.offered_mib = offered_mib
        self.scores = {}
        super().__init__(path)

    def restart(self, boot="boot"):
        mine = inventory(0, boot=boot)._replace(memory_bytes=self.offered_mib * MIB)
        self.core = HostCore("box", mine, self.ledger.spent(), self.ledger.leases())
        return self.step(MemoryRoom(TOTAL_MIB * MIB, TOTAL_MIB * MIB))

    def step(self, *events, after_s=0.0):
        effects = super().step(*events, after_s=after_s)
        for action in acts(effects, records.StartJob | records.SetOomScore):
            self.scores[action.lease.number] = action.oom_score
        return effects

    def start(self, *reserved):
        for mib in reserved:
            number = self.core.spent.highest + 1
            lease = Lease(host="box", vlan=10, number=number, gpus=(), memory_bytes=mib * MIB)
            spec = JobSpec(argv=(b"x",), gpus=0, grace_s=60)
            grant = frames.LeaseGrant(job_id=number, user="ann", lease=lease, spec=spec)
            self.step(from_scheduler(grant))
            self.step(records.JobStarted(number=number, start=Start()))

    def sees(self, used, available, processes=1, after_s=0.2):
        jobs = tuple(
            JobMemory(number=n, used_bytes=mib * MIB, largest_process_bytes=mib * MIB // processes)
            for n, mib in used.items()
        )
        room = MemoryRoom(TOTAL_MIB * MIB, available * MIB)
        return self.step(room, MemorySampled(jobs=jobs), after_s=after_s)

    def end(self, number, outcome=SUCCESS, peak=None):
        if peak:
            outcome = outcome._replace(usage=Usage(peak_memory_bytes=peak * MIB))
        effects = self.step(records.JobExited(number=number, outcome=outcome))
        return next(d.outcome for d in bodies(effects, frames.JobDone) if d.number == number)

    def kernels_victim(self, largest_process):
        """Return the job that Linux would kill. Job 0 stands for a process with no score."""
        points = {
            number: mib + self.scores.get(number, 0) * TOTAL_MIB / 1000
            for number, mib in largest_process.items()
        }
        return max(points, key=points.get)


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path / "ledger.db")


def acts(effects, kind):
    return [action for action in effects.act if isinstance(action, kind)]


def stopped(effects):
    return {action.lease.number for action in acts(effects, StopJob)}


def test_a_job_past_its_memory_is_warned_once_and_goes_on_while_there_is_plenty(box):
    box.start(100)
    assert not acts(box.sees({1: 100}, available=900), AmendJob)
    effects = box.sees({1: 150}, available=850)
    (warning,) = acts(effects, AmendJob)
    assert "150 MiB of memory, over the 100 MiB" in warning.notice
    assert "over the 100 MiB" in bodies(effects, frames.Beacon)[0].leases[0].usage.warning
    assert not acts(box.sees({1: 900}, available=100, after_s=60), AmendJob | StopJob)
    box.sees({1: 50}, available=950)
    outcome = box.end(1)
    assert outcome.is_success() and outcome.usage.peak_memory_bytes == 900 * MIB
    assert "--memory 1G" in outcome.usage.warning


def test_when_memory_is_short_the_offender_is_stopped_and_not_the_larger_honest_job(box):
    box.start(800, 100)
    effects = box.sees({1: 700, 2: 260}, available=40)
    assert stopped(effects) == {2} and acts(effects, AmendJob)[-1].lease.grace_s == 5
    outcome = box.end(2, STOPPED, peak=280)
    assert (outcome.cause, outcome.took_too_much_memory) == ("fault", True)
    assert outcome.detail == (
        "stopped because its host ran short of memory, and it used 280 MiB of memory, over the "
        "100 MiB that it reserved: ask for --memory 0.5G or more, or use less"
    )
    assert box.end(1).usage == Usage(peak_memory_bytes=700 * MIB)


def test_offenders_are_stopped_one_at_a_time_and_only_while_memory_stays_short(box):
    box.start(100, 100, 100)
    assert stopped(box.sees({1: 110, 2: 500, 3: 300}, available=10)) == {2}
    assert stopped(box.sees({1: 110, 2: 500, 3: 300}, available=10, after_s=3)) == {2}
    box.end(2, STOPPED)
    assert not stopped(box.step(MemorySampled(jobs=())))  # The last figure counted job 2.
    assert not stopped(box.sees({1: 110, 3: 300}, available=510))
    assert stopped(box.sees({1: 110, 3: 800}, available=10)) == {3}


def test_a_stopped_job_that_cannot_die_does_not_shield_the_next_offender(box):
    box.start(100, 100)
    box.sees({1: 500, 2: 300}, available=10)
    assert stopped(box.sees({1: 500, 2: 300}, available=10, after_s=20)) == {1, 2}


def test_a_job_with_no_memory_option_or_that_is_back_within_it_is_never_stopped(box):
    box.start(0, 100)
    box.sees({1: 100, 2: 200}, available=700)
    assert not stopped(box.sees({1: 900, 2: 90}, available=0))


def test_memory_is_short_too_when_the_jobs_have_all_that_the_host_offers(tmp_path):
    box = Box(tmp_path / "ledger.db", offered_mib=400)  # As in a Slurm job with no cgroup.
    box.start(300, 100)
    assert not stopped(box.sees({1: 200, 2: 150}, available=650))
    assert stopped(box.sees({1: 200, 2: 190}, available=610)) == {2}


def test_the_peak_and_the_verdict_outlast_the_daemon(box):
    box.start(800, 100)
    box.sees({1: 600}, available=400, after_s=10)
    box.sees({1: 300, 2: 690}, available=10)
    box.restart()
    assert "it used 690 MiB" in box.end(2, STOPPED).detail
    assert box.end(1).usage.peak_memory_bytes == 600 * MIB


def test_a_job_too_short_to_be_sampled_has_its_keepers_peak_and_the_warning(box):
    box.start(100, 1)
    assert "over the 100 MiB" in box.end(1, peak=200).usage.warning
    assert box.end(2, peak=12).usage.warning is None  # That may be only its keeper's size.


@pytest.mark.parametrize("reserved", [(800, 100), (100, 800)])
def test_the_kernel_takes_an_offender_that_was_never_sampled(box, reserved):
    box.start(*reserved)
    honest, offender = reserved.index(800) + 1, reserved.index(100) + 1
    assert box.kernels_victim({0: 90, honest: 790, offender: 120}) == offender


def test_the_kernel_takes_an_offender_of_many_small_processes(box):
    box.start(800, 100)
    box.sees({1: 790}, available=200)
    box.sees({2: 160}, available=60, processes=8)
    assert box.kernels_victim({1: 790, 2: 20}) == 2


def test_the_kernel_takes_a_job_with_no_memory_option_after_an_offender_and_before_the_honest(box):
    box.start(400, 100, 0)
    box.sees({1: 390, 2: 50, 3: 300}, available=260)
    assert box.kernels_victim({1: 390, 2: 310, 3: 300}) == 2
    assert box.kernels_victim({1: 390, 2: 50, 3: 300}) == 3


def test_the_kernel_takes_a_large_outsider_before_honest_jobs(box):
    box.start(200, 0)
    box.sees({1: 190, 2: 100}, available=700)
    assert box.kernels_victim({0: 700, 1: 190, 2: 100}) == 0


@pytest.mark.parametrize(
    ("reserved", "words", "is_to_blame"),
    [
        (100, "it used 300 MiB of memory, over the 100 MiB that it reserved: ask for", True),
        (0, "it used 300 MiB, and had reserved none: ask for --memory 0.5G", True),
        (800, "although it used 300 MiB of the 800 MiB that it reserved", False),
    ],
)
def test_a_job_that_the_kernel_killed_says_so(box, reserved, words, is_to_blame):
    box.start(reserved)
    outcome = box.end(1, KILLED, peak=300)
    assert outcome.detail.startswith("killed by the kernel") and words in outcome.detail
    assert (outcome.exit_code, outcome.took_too_much_memory) == (137, is_to_blame)


def test_a_kill_that_may_have_been_anothers_is_blamed_only_on_an_offender(box):
    box.start(800, 100)
    failed = Outcome(cause="exited", exit_code=1, oom_kill="nearby")
    assert box.end(1, failed, peak=300).detail is None
    assert box.end(2, failed, peak=300).took_too_much_memory


def test_a_job_that_had_succeeded_before_it_could_be_stopped_keeps_its_success(box):
    box.start(100, 800)
    box.sees({1: 200, 2: 100}, available=700)
    # Job 1 has exited, but the core hears of that only once its outputs have been counted.
    assert stopped(box.sees({2: 790}, available=40)) == {1}
    outcome = box.end(1)
    assert outcome.is_success() and not outcome.took_too_much_memory and not outcome.detail
    assert "over the 100 MiB" in outcome.usage.warning
