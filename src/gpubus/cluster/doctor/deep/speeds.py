"""Turns the rates that the probes measured into a speed for each model of real GPU."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import median

from gpubus.cluster.doctor.deep.jobs import ProbeJobs
from gpubus.cluster.doctor.deep.verdicts import GpuTrial, fault_in
from gpubus.cluster.doctor.findings import Finding
from gpubus.model.errors import GpubusError, Unreachable
from gpubus.model.gpu_speeds import Rates
from gpubus.model.units import counted

# The share of its published rates that a healthy GPU is taken to reach. Without this, a model that
# was measured would seem slower than its equal that was not.
SHARE_OF_PUBLISHED_RATES = 0.8


def measure_models(trials: Iterable[GpuTrial], jobs: ProbeJobs) -> Iterator[Finding]:
    """Yield a finding for each model. The admin's measurements go to the scheduler."""
    speeds_of: defaultdict[str, list[float]] = defaultdict(list)
    for trial in trials:
        report = trial.cold.reports[0] if trial.cold and trial.cold.reports else None
        if not report or trial.gpu.emulated or not trial.gpu.model or fault_in(trial, report):
            continue
        if error := report.get("rates_error"):
            detail = f"its speed could not be measured: {error.removesuffix('.')}."
            yield trial.finding("speed", "skip", detail, "Jobs run all the same, and show it.")
        elif "rates" in report:
            speed = Rates(**report["rates"]).speed() / SHARE_OF_PUBLISHED_RATES
            speeds_of[trial.gpu.model].append(speed)
    if not speeds_of:
        return
    why_not_sent = _send({model: median(speeds) for model, speeds in speeds_of.items()}, jobs)
    for model, speeds in speeds_of.items():
        detail = (
            f"{model} is {median(speeds):.2f} times as fast as a V100, "
            f"by {counted(len(speeds), 'GPU')}."
        )
        yield Finding("speed", "ok", f"{detail} {why_not_sent or 'The scheduler has been told.'}")


def _send(speed_by_model: dict[str, float], jobs: ProbeJobs) -> str | None:
    """Send the speeds to the scheduler, or return a sentence on why they were not sent."""
    if not jobs.is_the_admins():
        return "The scheduler takes this figure only from the admin."
    try:
        jobs.report_speeds(speed_by_model)
    except Unreachable:
        raise
    except GpubusError as error:
        return f"The scheduler did not take it: {str(error).splitlines()[0]}"
    return None
