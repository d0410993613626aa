"""A scheduler that is restarted with its clock a year ahead, and then with the clock put right."""

import pytest

from gpubus.messages import frames, joining
from gpubus.messages.members import BusAddress, Member, Roster
from gpubus.messages.recovery import RecoveryReport, Rollback
from gpubus.model.ages import ClockHistory
from gpubus.services.scheduler.core import SchedulerCore
from gpubus.services.scheduler.journal.future_dates import without_future_dates
from gpubus.services.scheduler.journal.recovery_records import RecoveryRecord
from support.bench import SchedulerBench, bodies, from_user
from support.clocks import YEAR_S
from support.rollback_bench import RollbackBench

DAY_S = 86400.0


class JumpingBench(SchedulerBench):
    """Loads its core as the service does, and keeps the clock's history."""

    def __init__(self, path, **settings):
        self.history = ClockHistory([(1000.0 - YEAR_S, 1000.0)])
        super().__init__(path, **settings)

    def _start(self):
        super()._start()
        recovered = without_future_dates(self.journal.recover(), self.now_s)
        self.core = SchedulerCore(
            self._config, recovered, self.journal, self.now_s, ages=self.history
        )

    def step(self, *events, after_s=0.0):
        self.history.add(self.now_s + after_s, after_s)
        return super().step(*events, after_s=after_s)

    def reboot(self, jump_s):
        self.now_s += jump_s
        self.history.add(self.now_s, elapsed_s=None)
        self.restart()
        self.step()


def test_records_and_environments_outlast_a_jump_and_still_expire_on_time(tmp_path):
    bench = JumpingBench(tmp_path / "journal.db", keep_jobs=30 * DAY_S)
    bench.beacon("box", 1)
    bench.ran(1.0)
    bench.reboot(YEAR_S)
    bench.step(after_s=DAY_S)
    bench.reboot(-YEAR_S)
    bench.step(after_s=5 * DAY_S)
    assert bench.journal.env_of(1) == b"A=1"
    bench.step(after_s=2 * DAY_S)
    assert bench.journal.env_of(1) is None and bench.show(1).state == "succeeded"
    bench.step(after_s=23 * DAY_S)
    assert bench.core.state.job(1) is None


def test_use_that_was_dated_in_the_future_does_not_put_its_user_last(tmp_path):
    bench = JumpingBench(tmp_path / "journal.db", queue="fair")
    bench.beacon("box", 1)
    bench.reboot(YEAR_S)
    bench.beacon("box")
    bench.ran(1.0, user="ann")
    bench.reboot(-YEAR_S)
    bench.beacon("box")
    running, _, anns = (bench.submit(user=user) for user in ("bob", "bob", "ann"))
    bench.step(bench.done_frame(running), after_s=5.0)
    assert bench.running() == [anns]


def test_a_token_outlasts_a_jump_and_none_is_good_for_a_year(tmp_path):
    bench = JumpingBench(tmp_path / "journal.db")
    bus = BusAddress(vlan=10, endpoint="", publish_endpoint="", key="")
    scheduler = Member(name="scheduler", role="scheduler", vlans=(10,))
    bench.journal.commit([Roster(members=(scheduler,), buses=(bus,))])
    bench.restart()

    def invite(name):
        member = Member(name=name, role="user", vlans=())
        bench.step(from_user(joining.Invite(key=name, member=member, for_s=DAY_S), "root", "admin"))
        return bench.core.state.roster.invitations[-1].invitee().name

    def refusals_of(invitee):
        join = joining.Join(key=invitee.ljust(40, "k"), machine="", boot="")
        refusals = bodies(bench.step(from_user(join, invitee, "invitee")), frames.Refused)
        return [refusal.message.split(".")[0] for refusal in refusals]

    early = invite("ann")
    bench.reboot(YEAR_S)
    late = invite("bob")
    bench.reboot(-YEAR_S)
    assert refusals_of(early) == [] and bench.core.state.roster.named("ann")
    assert refusals_of(late) == ["the head's clock has been set back since the token was made"]


@pytest.mark.parametrize("jump_s", [0, YEAR_S, -YEAR_S])
def test_a_resend_is_in_doubt_only_if_it_is_older_than_a_rollback(tmp_path, jump_s):
    def is_held(age_s):
        request = bench.request(wait_for_host=True)
        accepted = bench.answer(request._replace(body=request.body._replace(age_s=age_s)))
        return bench.show(accepted.job_id).held

    bench = JumpingBench(tmp_path / "journal.db")
    report = RecoveryReport(
        rollback=Rollback(cause="restore"), noticed_at=bench.now_s, is_asking=False
    )
    bench.journal.commit([RecoveryRecord(report=report, keyless=("old",))])
    bench.step(after_s=5.0)
    bench.reboot(jump_s)
    bench.step(after_s=5.0)
    assert is_held(age_s=20.0) and not is_held(age_s=2.0)
    bench.step(after_s=60.0)
    assert not is_held(age_s=20.0)


def test_mending_dates_at_a_restart_does_not_let_a_gang_with_no_environment_grow():
    head = RollbackBench()
    head.add_host("box")
    backup = head.journal.copy()
    gang = head.submit(gang="ranks", max_nodes=2)
    head.run(2)
    head.roll_back(backup)
    head.restart()
    head.add_host("new")
    head.run(2)
    job = head.show(gang)
    assert job.lacks_environment and [lease.host for lease in job.leases] == ["box"]
