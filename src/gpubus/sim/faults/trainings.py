"""The GPUs and the trainings of a mixed trial, which give the scheduler cause to move and pause.

A **training** is a job that takes a number of steps, at a pace that depends on its command and on
the model of its GPUs. It reports its progress, and a later attempt goes on from the step that the
last one reached. The scheduler sees the reports, and never the speeds in this file.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

from gpubus.messages.outcomes import Metrics, Outcome
from gpubus.messages.specs import JobSpec
from gpubus.model.choices import MoveTimes, PauseLimits, SchedulerConfig
from gpubus.sim.clock import Clock
from gpubus.sim.machine import Machine, Run

MODELS = ("K80", "P100", "V100", "A100")
_AS_RATED = {"K80": 0.25, "P100": 0.4, "V100": 0.6, "A100": 1.0}
TOP_STEPS_PER_S = 10.0
START_UP_S = 0.3
REPORT_EVERY_S = 1.0
SUBMITS_WITHIN_S = 35.0
# A storm goes on for up to so long while jobs do, as most moves come once the queue is empty.
LONGEST_STORM_S = 130.0
LONG_STEPS = (100, 280)
SHORT_STEPS = (3, 20)


class Command(NamedTuple):
    """How the jobs of one command behave."""

    speeds: Mapping[str, float] = _AS_RATED  # By model. Where it has none, the job crashes.
    reports_pace: bool = True
    reports_total: bool = True
    resumes: bool = True  # If not, every attempt begins at step 0.


COMMANDS = {
    b"resnet": Command(),
    b"bert": Command(speeds={"K80": 0.2, "P100": 0.3, "V100": 1.0, "A100": 0.9}),
    b"gan": Command(reports_total=False),
    b"starved": Command(speeds=dict.fromkeys(MODELS, 1.0)),
    b"contrary": Command(speeds={"K80": 1.0, "P100": 0.9, "V100": 0.4, "A100": 0.3}),
    b"outdated": Command(speeds={"K80": 0.25, "P100": 0.4, "V100": 0.6}),
    b"mute": Command(reports_pace=False),
    b"forgetful": Command(resumes=False),
}
_COMMONEST = (b"resnet", b"resnet", b"resnet", b"bert", b"contrary")


class Submission(NamedTuple):
    """When to submit a training, and how to make one of an ordinary trial's random job."""

    at_s: float
    adapt: Callable[[JobSpec], JobSpec]


def some_models(dice: Random, slots: Sequence[int]) -> list[list[str]]:
    """Return the model of each GPU of each host. Some hosts have unequal ones."""
    while True:
        models = [
            dice.choices(MODELS, k=count) if dice.random() < 0.35 else [dice.choice(MODELS)] * count
            for count in slots
        ]
        if len({model for of_host in models for model in of_host}) > 1:
            return models


def hastened(dice: Random, config: SchedulerConfig) -> SchedulerConfig:
    """Return the config with moves and pauses that take seconds, as a trial's jobs do."""
    if dice.random() < 0.7:
        config = config._replace(queue="auto", pause_long_jobs=True)
    return config._replace(
        move_times=MoveTimes(
            least_run_s=1.0,
            unmeasured_start_s=1.0,
            copy_patience_s=dice.choice((2.0, 8.0)),
            rest_after_failure_s=3.0,
        ),
        pause_limits=PauseLimits(
            most_pauses=dice.choice((1, 2, 5)),
            runs_per_restart=dice.choice((0.3, 1.0)),
            longest_pause_s=dice.choice((6.0, 30.0)),
            most_waited_s=dice.choice((12.0, 1000.0)),
        ),
    )


def some_submissions(dice: Random, slots: Sequence[int]) -> list[Submission]:
    """Return enough long trainings to fill most GPUs at once, and short ones that come later."""
    gpus = sum(slots)
    long = partial(_as_training, dice, slots, LONG_STEPS)
    short = partial(_as_training, dice, slots, SHORT_STEPS)
    submissions = [
        Submission(SUBMITS_WITHIN_S * dice.random() ** 6, long)
        for _ in range(dice.randint(max(gpus - 2, 2), gpus + 1))
    ]
    for _ in range(dice.randint(4, 8)):
        submissions.append(Submission(dice.uniform(0, SUBMITS_WITHIN_S), short))
    return submissions


def _as_training(
    dice: Random, slots: Sequence[int], step_range: tuple[int, int], spec: JobSpec
) -> JobSpec:
    """Return the job as a training. Most lose what would keep them from being moved or paused."""
    steps = dice.randint(*step_range)
    command = dice.choice((*COMMANDS, *_COMMONEST))
    has_an_estimate = dice.random() < (0.7 if step_range == SHORT_STEPS else 0.3)
    spec = spec._replace(
        argv=(command, b"%d" % steps),
        estimate_s=steps / TOP_STEPS_PER_S if has_an_estimate else None,
        preemptible=dice.random() < 0.85,
        grace_s=dice.choice((0, 2, 6)),
    )
    if dice.random() < 0.8:
        spec = spec._replace(priority=0, gpu_memory_bytes=0, after=(), after_any=(), inputs=())
    if dice.random() < 0.6:  # A long job's many checkpoints make a trial slow.
        spec = spec._replace(checkpoint=())
    if spec.gang and dice.random() < 0.75:
        spec = spec._replace(gang=None, nodes=1, max_nodes=0)
    if not (spec.gang or spec.host) and max(slots) > 1 and dice.random() < 0.1:
        spec = spec._replace(gpus=2, gpu_memory_bytes=0)
    return spec


class _Attempt(NamedTuple):
    """One rank's run of a training."""

    machine: Machine
    run: Run
    command: Command
    steps_per_s: float
    first_step: float
    total: int


class Trainings:
    """Plays the trainings on all the machines of a trial."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._models: dict[str, Sequence[str]] = {}  # By host, for each of its GPUs.
        self._saved_steps: dict[tuple[int, str, int], float] = {}  # By job id, name and rank.
        self._doomed: set[Run] = set()  # The runs on GPUs that their commands cannot use.

    def add_machine(self, name: str, machine: Machine, models: Sequence[str]) -> None:
        self._models[name] = models
        machine.play_elsewhere = partial(self._play, machine)

    def model_of(self, host: str, gpu: int) -> str:
        return self._models[host][gpu]

    def models_of(self, run: Run) -> set[str]:
        """Return the models of the GPUs that the run really has."""
        return {self.model_of(run.grant.lease.host, gpu) for gpu in run.lease.gpus}

    def has_crashed(self, run: Run) -> bool:
        """Whether the run has failed because its command cannot use its GPUs."""
        return run in self._doomed and run.outcome is not None and run.outcome.cause == "exited"

    def _play(self, machine: Machine, run: Run) -> bool:
        """Begin the run if it is a training, and return whether it is one."""
        argv = run.grant.spec.argv
        if not argv or argv[0] not in COMMANDS:
            return False
        command = COMMANDS[argv[0]]
        speed = min(command.speeds.get(model, 0.0) for model in self.models_of(run))
        if not speed:
            self._doomed.add(run)
            self._clock.after(START_UP_S, _exit, machine, run, 1)
            return True
        attempt = _Attempt(
            machine=machine,
            run=run,
            command=command,
            steps_per_s=speed * TOP_STEPS_PER_S,
            first_step=self._saved_steps.get(_key_of(run), 0) if command.resumes else 0,
            total=int(argv[1]),
        )
        self._clock.after(START_UP_S, self._go_on, attempt, attempt.first_step)
        return True

    def _go_on(self, attempt: _Attempt, step: float) -> None:
        """Save and report `step`, which the run has just reached, and plan its next report."""
        run = attempt.run
        if run.outcome or run.is_stopping:
            return
        self._saved_steps[_key_of(run)] = step
        if attempt.command.reports_pace:
            attempt.machine.report_progress(run, _metrics_at(attempt, step))
        if step >= attempt.total:
            _exit(attempt.machine, run, 0)
            return
        next_step = min(step + attempt.steps_per_s * REPORT_EVERY_S, attempt.total)
        self._clock.after((next_step - step) / attempt.steps_per_s, self._go_on, attempt, next_step)


def _key_of(run: Run) -> tuple[int, str, int]:
    return run.lease.job_id, run.grant.spec.name, run.rank_number()


def _metrics_at(attempt: _Attempt, step: float) -> Metrics:
    """Return what a host would make of the reports so far. The first shows no pace yet."""
    metrics = Metrics(step=step, first_step_s=START_UP_S)
    if attempt.command.reports_total:
        metrics = metrics._replace(total=attempt.total)
    if step > attempt.first_step:
        left_s = (attempt.total - step) / attempt.steps_per_s if metrics.total else None
        metrics = metrics._replace(steps_per_s=attempt.steps_per_s, left_s=left_s)
    return metrics


def _exit(machine: Machine, run: Run, exit_code: int) -> None:
    outcome = Outcome(cause="cancelled" if run.is_stopping else "exited", exit_code=exit_code)
    machine.end(run, outcome)
