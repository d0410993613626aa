"""One seed's disasters: a small cluster on one VLAN, its work, and all that happens to it."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from random import Random
from typing import get_args

from gpubus.home.settings import SchedulerSettings
from gpubus.messages.asking import CancelJobs, DrainHost, ForgetHost, UpdateJobs
from gpubus.messages.frames import Body, Frame
from gpubus.messages.jobs import Job, Selection
from gpubus.messages.joining import Revoke
from gpubus.messages.members import SCHEDULER, Member, Role, Roster, Standby
from gpubus.messages.outcomes import Outcome
from gpubus.messages.specs import JobSpec
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS, SchedulerConfig
from gpubus.model.events import Event
from gpubus.services.scheduler.recovery.claims import UNKNOWN_SPEC
from gpubus.sim.faults.ambushes import AMBUSH_SHARE, is_in_a_move_or_a_pause, some_ambush_delay_s
from gpubus.sim.faults.disasters.head import SCHEDULER_MEMBER, VLAN, Head, HomeCopy, Witness
from gpubus.sim.faults.disasters.host import Host, Loss
from gpubus.sim.faults.disasters.judge import Judge
from gpubus.sim.faults.disasters.port import Port
from gpubus.sim.faults.disasters.user import User
from gpubus.sim.faults.preemption_judge import PreemptionJudge
from gpubus.sim.faults.storm import Storm
from gpubus.sim.faults.trainings import (
    LONGEST_STORM_S,
    Trainings,
    hastened,
    some_models,
    some_submissions,
)
from gpubus.sim.faults.violations import check
from gpubus.sim.faults.work import has_environments, short_specs, some_requirements, some_spec
from gpubus.sim.network import Weather, World

STORMS_S = (15.0, 15.0, 15.0, 30.0, 30.0, 70.0)
MIXED_STORMS_S = (30.0, 45.0, 70.0)
SETTLE_WITHIN_S = 900.0
LOOK_EVERY_S = 0.5
OLDEST_STANDBY_COPY_S = 60.0
COPIES = 4
SUBMITS = 14
SUBMITS_BESIDE_TRAININGS = 2
BURST_JOBS = 25
USERS = ("ann", "bob", "eve")  # All but the first may be revoked.


class DisasterTrial:
    """One seed's run. The first head is on the first host's machine, or on one of its own."""

    def __init__(self, seed: int, *, is_mixed: bool = False) -> None:
        """A mixed trial has GPUs of several models, and trainings that are moved and paused."""
        self.counts: Counter[str] = Counter()
        dice = self._dice = Random(f"mixed disasters/{seed}" if is_mixed else f"disasters/{seed}")
        self._is_mixed = is_mixed
        self._has_environments = has_environments(seed)
        self._storm_s = dice.choice(MIXED_STORMS_S if is_mixed else STORMS_S)
        self._has_a_standby = dice.random() < 0.5
        # A host of release 0.3 follows no takeover.
        has_old_hosts = not self._has_a_standby and dice.random() < 0.3
        names = [f"host{number}" for number in range(dice.randint(2, 3))]
        self._storm = Storm(dice, names)  # For the hosts' clocks and crashes.
        self._storm.on_crash = self._crash_host
        world = World(self._on_event, self._storm)
        self._clock = world.clock
        config = _some_config(dice)
        if is_mixed:
            config = hastened(dice, config)
        self._first, self._second = (
            Head(machine, world, Storm(dice, [SCHEDULER], punctual=USERS), config)
            for machine in (dice.choice((names[0], "head")), names[-1])
        )
        self._head = self._first  # The one of the newest epoch.
        self._members = [_member(name, "host", name != self._first.machine) for name in names]
        self._members += [_member(name, "user", name != USERS[0]) for name in USERS]
        self._hosts = {
            each.name: Host(
                world, each, dice.choice((1, 1, 2, 3)), is_old=has_old_hosts and dice.random() < 0.5
            )
            for each in self._members
            if each.role == "host"
        }
        self._trainings = Trainings(self._clock)
        if is_mixed:
            self._give_the_gpus_models()
        self._users = [User(world.under(Weather()), m) for m in self._members if m.role == "user"]
        preemption_judge = PreemptionJudge(
            self._clock, config, self._trainings, self._job_of, self.counts
        )
        self._judge = Judge(self._first, self._hosts, preemption_judge, self.counts)
        self._ports: dict[str, Port] = {}
        self._copies: list[HomeCopy] = []  # Of the head of the newest epoch.
        self._epochs = count(1)
        self._refs = count(1)
        self._are_heads_apart = False
        self._connect()

    def _give_the_gpus_models(self) -> None:
        models = some_models(self._dice, self._slots())
        for host, of_host in zip(self._hosts.values(), models, strict=True):
            host.models = of_host
            self._trainings.add_machine(host.name, host.machine, of_host)

    def _slots(self) -> list[int]:
        return [host.gpus for host in self._hosts.values()]

    def _connect(self) -> None:
        heads = {head.address.endpoint: head for head in (self._first, self._second)}
        for head in heads.values():
            head.on_commit = self._judge.on_commit
            head.storm.on_crash = partial(self._crash_scheduler, head)
        for user in self._users:
            user.on_sent = self._judge.on_sent
            user.on_accepted = self._judge.on_accepted
        nodes = [host.node for host in self._hosts.values()] + [user.node for user in self._users]
        roster = Roster(
            version=1, members=(SCHEDULER_MEMBER, *self._members), buses=(self._first.address,)
        )
        if self._has_a_standby:
            standby = Standby(host=self._second.machine, buses=(self._second.address,))
            roster = roster._replace(standby=standby)
            self._hosts[standby.host].standby_roster = roster
        self._first.found(roster)
        self._first.start()
        for member, node in zip(self._members, nodes, strict=True):
            port = self._ports[member.name] = Port(node, member, heads, self._first.address)
            port.on_linked = self._judge.on_linked
            node.start()
        self._keep_looking()
        self._copy_the_head()

    def run(self) -> Counter[str]:
        """Play the storm and the calm after it. Return how often each kind of thing happened."""
        self._plan()
        self._clock.run(self._storm_s)
        while self._is_mixed and self._clock.now_s < LONGEST_STORM_S and self._runs_any_job():
            self._clock.run(self._clock.now_s + 5)
        for storm in (self._storm, self._first.storm, self._second.storm):
            storm.raging = False
        self._are_heads_apart = False
        while not self._has_settled():
            check(self._clock.now_s < self._storm_s + SETTLE_WITHIN_S, self._what_is_left())
            self._tidy_up()
            self._clock.run(self._clock.now_s + 1)
        self._judge.check_endings(self._head.jobs(), self._head.journal.recover().roster)
        return self.counts

    def _plan(self) -> None:
        dice = self._dice
        ordinary = [  # One that is listed twice is twice as likely.
            self._crash_any,
            self._cut,
            self._cut,
            self._reboot_a_host,
            self._reboot_the_head,
            self._kill_keeper,
            self._cancel,
            self._update,
            self._forget,
            self._drain,
            self._stop_a_runner,
            self._revoke,
        ]
        plan = dice.choices(ordinary, k=dice.randrange(12))
        plan += [self._revoke] * dice.randrange(2)
        plan += [self._lose_a_ledger] * dice.choice((0, 0, 1, 2))
        plan += [self._roll_back] * dice.choice((0, 0, 1, 2) if self._has_a_standby else (1, 2, 3))
        if self._has_a_standby:
            plan.append(self._take_over)
        for happening in plan:
            self._clock.at(dice.uniform(0, self._storm_s), happening)
        if self._is_mixed:
            for at_s, adapt in some_submissions(dice, self._slots()):
                self._clock.at(at_s, self._submit_a_training, adapt)
        # Most jobs and copies come early, so that a copy has a queue which then goes on.
        for _ in range(SUBMITS_BESIDE_TRAININGS if self._is_mixed else SUBMITS):
            self._clock.at(self._storm_s * dice.random() ** 4, self._submit)
        for happening in [self._copy_the_head, self._copy_a_ledger] * COPIES:
            self._clock.at(self._storm_s * dice.random() ** 2, happening)
        if dice.random() < 0.2:
            self._clock.at(dice.uniform(0, self._storm_s), self._submit_a_burst)

    def _keep_looking(self) -> None:
        """Have the heads ask after each other, and the ports look for the head."""
        first, second = self._first, self._second
        if first.bus and second.bus and not self._are_heads_apart:
            asker, asked = self._dice.sample((first, second), 2)
            asker.ask_at(asked)
        check(not self._head.is_fenced(), "the newest head was fenced")
        if first.bus and first.headship.successor:
            self.counts["heads fenced"] += 1
            first.stop()
            if own := self._ports.get(first.machine):
                own.move_to(first.headship.successor)
        for port in self._ports.values():
            port.look()
        self._clock.after(LOOK_EVERY_S, self._keep_looking)

    # The work.

    def _submit(self) -> None:
        user = self._dice.choice((self._users[0], *self._users))
        spec = some_spec(self._dice, self._slots(), user.job_ids)
        host = self._dice.choice([*self._hosts]) if self._dice.random() < 0.2 else None
        if self._dice.random() < 0.4:  # Such a job has no excuse for running twice.
            spec = JobSpec(argv=(b"train",), wait_for_host=True)
        spec = spec._replace(
            notify=False,
            host=None if spec.gang else host,
            estimate_s=self._dice.uniform(0, self._storm_s / 3),
        )
        if self._has_environments:
            spec = spec._replace(requirements=some_requirements(self._dice), reads_build_logs=True)
        user.submit([spec])

    def _submit_a_training(self, adapt: Callable[[JobSpec], JobSpec]) -> None:
        user = self._dice.choice((self._users[0], *self._users))
        spec = some_spec(self._dice, self._slots(), user.job_ids)
        user.submit([adapt(spec._replace(notify=False, host=None))])

    def _submit_a_burst(self) -> None:
        specs = short_specs(self._dice, snapshot=None)[:BURST_JOBS]
        self._users[0].submit(specs)

    # The disasters.

    def _on_event(self, event: Event) -> None:
        if self._storm.raging and is_in_a_move_or_a_pause(event):
            self._perhaps_ambush(event["job"])

    def _perhaps_ambush(self, job_id: int) -> None:
        """Deal a fault in the middle of a move or a pause, or copy the head just then."""
        dice = self._dice
        if dice.random() < AMBUSH_SHARE:
            self._clock.after(0, self._copy_the_head)
        if dice.random() < AMBUSH_SHARE:
            self.counts["ambushes"] += 1
            cancel = CancelJobs(selection=Selection(ranges=((job_id, job_id),)))
            faults: list[Callable[[], None]] = [
                *[self._roll_back] * 3,
                partial(self._as_the_admin, cancel),
                self._lose_a_ledger,
                self._crash_any,
                self._reboot_a_host,
                self._cut,
                self._drain,
            ]
            self._clock.after(some_ambush_delay_s(dice), self._in_the_storm, dice.choice(faults))

    def _in_the_storm(self, fault: Callable[[], None]) -> None:
        if self._storm.raging:
            fault()

    def _copy_the_head(self) -> None:
        self._copies.append(self._head.copy())

    def _copy_a_ledger(self) -> None:
        self._some_host().copy_ledger()

    def _roll_back(self) -> None:
        """Put an earlier copy back, perhaps while a host is down or cut off."""
        dice, head = self._dice, self._head
        copy = dice.choice(self._copies[-2:] + self._copies)
        has_old_hosts = any(host.is_old for host in self._hosts.values())
        ways = ["restores", "homes copied back"]
        if not has_old_hosts:  # Release 0.3 cannot refuse a grant that is still on its way.
            ways.append("journals copied back")
        way = dice.choice(ways)
        self.counts[way] += 1
        if way == "restores":
            head.restore(copy, next(self._epochs))
        elif way == "homes copied back":
            head.copy_home_back(copy)
        else:
            head.copy_journal_back(copy)
        if way != "journals copied back" and dice.random() < 0.4:  # The whole disk went back.
            head.reboot(dice.choice((copy.witness, Witness())))
        self._judge.on_rolled_back(head, is_a_copy_back=way != "restores")
        self._clock.after(self._some_downtime_s(), head.start)
        self._perhaps_lose_touch()

    def _take_over(self) -> None:
        """Make the standby the head. The old head is dead for a while, or is only cut off."""
        dice, old, new = self._dice, self._first, self._second
        self.counts["takeovers"] += 1
        oldest_s = self._clock.now_s - OLDEST_STANDBY_COPY_S
        copy = dice.choice([each for each in self._copies if each.at_s > oldest_s] or [old.copy()])
        held = self._hosts[new.machine].standby_roster
        assert held
        new.take_over(copy, held, next(self._epochs))
        self._head = new
        self._copies = [new.copy()]
        self._judge.on_rolled_back(new, is_a_copy_back=False)
        self._ports[new.machine].move_to(new.headship.epoch)
        apart_s = dice.uniform(0, 30)
        self._are_heads_apart = True
        self._clock.after(apart_s, setattr, self, "_are_heads_apart", False)
        for name in self._ports:
            stays = name == old.machine or (name != new.machine and dice.random() < 0.3)
            self._cut_for(
                new if stays else old, name, apart_s * dice.choice((1, dice.random() ** 2))
            )
        # One member then loses the new head for a while, and so tries the old one's address.
        self._clock.after(dice.uniform(1, 10), self._cut_for, new, dice.choice([*self._ports]), 3)
        if dice.random() < 0.5:
            self.counts["old heads that were only cut off"] += 1
        else:
            old.reboot(old.witness)
            back_s = dice.uniform(0, 30)
            self._clock.after(back_s, old.start)
            if own := self._hosts.get(old.machine):
                own.node.stop()
                own.machine.reboot()
                self._clock.after(back_s, own.node.start)
        new.start()
        self._perhaps_lose_touch()

    def _perhaps_lose_touch(self) -> None:
        """Keep some host from telling the head at once, or at all, what it has run."""
        if self._dice.random() < 0.5:
            self._cut_for(self._head, self._some_host().name, self._dice.uniform(0, 20))
        if self._dice.random() < 0.2:
            self._crash_host(self._some_host().name, self._dice.uniform(0, 20))
        if self._dice.random() < 0.2:
            self._lose_a_ledger()

    def _lose_a_ledger(self) -> None:
        host = self._some_host()
        if not host.is_old:
            self.counts["ledgers lost"] += 1
            self.counts["jobs that ran as a ledger was lost"] += len(host.machine.running())
            self._crash_host(host.name)
            loss = self._dice.choice(get_args(Loss))
            host.lose(loss)
            self._judge.on_ledger_lost(host.name, loss)

    # The ordinary faults.

    def _some_host(self) -> Host:
        return self._dice.choice([*self._hosts.values()])

    def _some_downtime_s(self) -> float:
        return 12 * self._dice.random() ** 4

    def _crash_any(self) -> None:
        if self._dice.random() < 0.4:
            self._crash_scheduler(self._head, SCHEDULER)
        else:
            self._crash_host(self._some_host().name)

    def _crash_scheduler(self, head: Head, name: str) -> None:
        self.counts["crashes"] += 1
        head.scheduler.stop()
        self._clock.after(self._some_downtime_s(), head.start)

    def _crash_host(self, name: str, down_s: float | None = None) -> None:
        self.counts["crashes"] += 1
        node = self._hosts[name].node
        node.stop()
        self._storm.step_clock(name)
        self._clock.after(down_s or self._some_downtime_s(), node.start)

    def _cut(self) -> None:
        self._cut_for(self._head, self._dice.choice([*self._ports]), self._dice.uniform(0, 15))

    def _cut_for(self, head: Head, name: str, length_s: float) -> None:
        self.counts["cuts"] += 1
        head.storm.cut.add((name, VLAN))
        self._clock.after(length_s, head.storm.cut.discard, (name, VLAN))

    def _reboot_a_host(self) -> None:
        self.counts["reboots"] += 1
        host = self._some_host()
        self._crash_host(host.name)
        host.machine.reboot()

    def _reboot_the_head(self) -> None:
        self.counts["reboots"] += 1
        self._head.reboot(self._copies[-1].witness)
        self._judge.on_witness_lost()
        self._clock.after(self._some_downtime_s(), self._head.start)

    def _kill_keeper(self) -> None:
        machine = self._some_host().machine
        if runs := machine.running():
            self.counts["keepers killed"] += 1
            machine.end(runs[0], Outcome(cause="fault", detail="its keeper was killed"))

    def _stop_a_runner(self) -> None:
        self.counts["runners stopped"] += 1
        host, user = self._some_host(), self._dice.choice(USERS)
        host.machine.runners_away.add(user)
        host.machine.tell_of_runners(host.node)
        self._clock.after(self._dice.uniform(0, 20), self._start_the_runners, host)

    def _start_the_runners(self, host: Host) -> None:
        host.machine.runners_away.clear()
        host.machine.tell_of_runners(host.node)

    # The admin.

    def _job_of(self, job_id: int) -> Job | None:
        state = self._head.state()
        return state.jobs.get(job_id) if state else None

    def _unfinished(self) -> list[Job]:
        state = self._head.state()
        return list(state.jobs.values()) if state else []

    def _cancel(self) -> None:
        if jobs := self._unfinished():
            self._as_the_admin(CancelJobs(selection=_only(self._dice.choice(jobs))))

    def _update(self) -> None:
        """Change a job's priority, and hold or release it."""
        if jobs := self._unfinished():
            job = self._dice.choice(jobs)
            if self._dice.random() < 0.5:
                self._release(job)
            else:
                priority = self._dice.randint(-2, 2)
                self._as_the_admin(UpdateJobs(selection=_only(job), held=True, priority=priority))

    def _release(self, job: Job) -> None:
        state = self._head.state()
        if state and not state.why_not_granting:  # Or the job may be in doubt by the time it is.
            if job.doubt:
                self._judge.on_released(job)
            self._as_the_admin(UpdateJobs(selection=_only(job), held=False))

    def _drain(self) -> None:
        self._as_the_admin(DrainHost(name=self._some_host().name, draining=True))

    def _forget(self) -> None:
        """Ask to forget a host. That is refused, unless the host is out of touch just then."""
        self._as_the_admin(ForgetHost(name=self._some_host().name))

    def _revoke(self) -> None:
        self._as_the_admin(Revoke(name=self._dice.choice(USERS[1:])))

    def _as_the_admin(self, body: Body) -> None:
        frame = Frame(
            src="admin", role="admin", dst=SCHEDULER, body=body, path=(VLAN,), ref=next(self._refs)
        )
        self._head.scheduler.post(frame)

    # The calm.

    def _tidy_up(self) -> None:
        """Do what an admin must, once every host has told its history."""
        state = self._head.state()
        if state is None or state.rollback.unreached or state.why_not_granting:
            return
        for user in self._users:
            if state.is_an_outsider(user.name):
                user.give_up()
        for host in state.hosts.values():
            if host.is_drained:
                self._as_the_admin(DrainHost(name=host.name, draining=False))
        if len(state.hosts) == len(self._hosts):
            for job in state.jobs.values():
                if job.spec.name == UNKNOWN_SPEC.name and not job.spec.gpus:
                    # Release 0.3 cannot say that the lease is a rendezvous, which never ends.
                    self._as_the_admin(CancelJobs(selection=_only(job)))
                if job.state == "queued" and job.doubt:
                    self._judge.check_held(job)
                if job.state == "queued" and job.held:
                    self._release(job)

    def _runs_any_job(self) -> bool:
        return any(host.machine.running() for host in self._hosts.values())

    def _has_settled(self) -> bool:
        """Whether one head is left, every job has ended, and every GPU is free again."""
        state = self._head.state()
        return (
            state is not None
            and (self._head is self._first or self._first.is_fenced())
            and not (state.jobs or state.rollback.unreached or state.why_not_granting)
            and not any(map(state.quotas.in_use, USERS))
            and not any(user.unanswered for user in self._users)
            and not self._runs_any_job()
            and len(state.hosts) == len(self._hosts)
            and all(
                host.is_live()
                and host.inventory.ledger == self._hosts[host.name].ledger.id
                and len(host.free.whole_gpus) == len(host.inventory.gpus)
                for host in state.hosts.values()
            )
        )

    def _what_is_left(self) -> str:
        if self._head is not self._first and not self._first.is_fenced():
            return "the old head was never fenced"
        if jobs := self._unfinished():
            return f"{jobs[0].spec.name} never ended, and is {jobs[0].state}"
        return "a host or a user never settled"


def _member(name: str, role: Role, joined: bool) -> Member:
    return Member(name=name, role=role, vlans=(VLAN,), key=name, joined=joined)


def _only(job: Job) -> Selection:
    return Selection(ranges=((job.id, job.id),))


def _some_config(dice: Random) -> SchedulerConfig:
    return SchedulerSettings(
        queue=dice.choice(QUEUE_ORDERS),
        placement=dice.choice(PLACEMENTS),
        silent_after=3,
        lost_after=dice.choice((2, 3600, 3600)),
        failover_term=3,
        grant_ahead=1,
        gang_start=dice.choice((5, 600)),
    ).config()
