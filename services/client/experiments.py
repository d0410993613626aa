"""Gathers each job's parameters and last metrics, for `gpubus results` and `Client.results`.

A job that has reported no metrics gets the last numbers in its log instead.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gpubus.bus.calls import Caller, Operation
from gpubus.messages.jobs import Job
from gpubus.model.errors import GpubusError
from gpubus.model.log_numbers import STEP_COUNTERS, Numbers, last_numbers
from gpubus.model.parameters import Parameters, parameters_of
from gpubus.services.client.logs.last_bytes import end_of_log
from gpubus.services.client.logs.read import AwayHosts
from gpubus.services.client.side_by_side import side_by_side

LOGS_AT_ONCE = 32
MOST_METRICS_OF_A_LOG = 100


class Experiment(NamedTuple):
    """One job, with what set it apart and what it measured."""

    job: Job
    parameters: Parameters
    metrics: dict[str, float]
    step: float | None = None
    total: float | None = None
    source: Literal["file", "log"] | None = None  # `file` is the one in `GPUBUS_METRICS`.


def gather(
    caller: Caller, jobs: Sequence[Job], on_failure: Callable[[int, str], None]
) -> Operation[list[Experiment]]:
    """Return each job as an experiment. `on_failure` is told of each log that could not be read."""
    parameters = parameters_of([job.spec for job in jobs])
    experiments = [_as_reported(job, own) for job, own in zip(jobs, parameters, strict=True)]
    away: AwayHosts = {}

    def read_the_log(position: int) -> Operation[None]:
        job = experiments[position].job
        try:
            stderr = yield from end_of_log(caller, job, "stderr", away)
            stdout = yield from end_of_log(caller, job, "stdout", away)
        except GpubusError as error:
            on_failure(job.id, str(error))
        else:  # A script prints its verdict on stdout, while bars go to stderr, so stdout wins.
            experiments[position] = _with_numbers(
                experiments[position], last_numbers(f"{stderr}\n{stdout}")
            )

    silent = (n for n, each in enumerate(experiments) if not each.metrics and _has_run(each.job))
    yield from side_by_side(deque(map(read_the_log, silent)), LOGS_AT_ONCE)
    return experiments


def _has_run(job: Job) -> bool:
    return bool(job.started_at or job.earlier or job.state in ("unknown", "lost"))


def _as_reported(job: Job, parameters: Parameters) -> Experiment:
    if job.metrics is None or job.metrics.is_from_log:
        return Experiment(job=job, parameters=parameters, metrics={})
    return Experiment(
        job=job,
        parameters=parameters,
        metrics=dict(job.metrics.values),
        step=job.metrics.step,
        total=job.metrics.total,
        source="file",
    )


def _with_numbers(experiment: Experiment, numbers: Numbers) -> Experiment:
    """Return the experiment with the numbers of a log. Progress that the job has reported stays."""
    if not numbers.metrics:
        return experiment
    counters = numbers.counters
    metrics = {name: count.value for name, count in counters.items() if name not in STEP_COUNTERS}
    metrics.update(list(numbers.metrics.items())[-MOST_METRICS_OF_A_LOG:])
    step = next((counters[name] for name in STEP_COUNTERS if name in counters), None)
    if step and experiment.step is None:
        experiment = experiment._replace(step=step.value, total=step.total)
    return experiment._replace(metrics=metrics, source="log")
