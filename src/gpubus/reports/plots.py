"""The picture for `gpubus parity --plot-out`. matplotlib is loaded only when it is needed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from gpubus.model.errors import GpubusError, InputError
from gpubus.model.history import History
from gpubus.reports.learning import Learning
from gpubus.reports.parity import units_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#2a6fbb", "#e07b28")


def _timings(run: History | Learning) -> Mapping[Any, tuple[str, float, float]]:
    """Each unit's worker, compute time and budget."""
    if isinstance(run, Learning):
        return run.timings()
    return {
        unit: (job.places[0][0], job.compute_s, job.budget_s)
        for unit, job in units_of(run).items()
        if job.places and job.compute_s is not None and job.budget_s is not None
    }


def new_figure(what: str, size_inches: tuple[float, float]) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise GpubusError(f"{what} needs matplotlib.\nInstall it: pip install matplotlib") from None
    return Figure(figsize=size_inches, layout="constrained")


def plot_parity(runs: Sequence[tuple[str, History | Learning]], path: Path) -> None:
    figure = new_figure("--plot-out", (12, 4.5))
    if (kind := path.suffix[1:].lower() or "png") not in figure.canvas.get_supported_filetypes():
        raise InputError(f"--plot-out cannot write {path.suffix} files.\nUse .png, .svg or .pdf.")
    left, right = figure.subplots(1, 2)
    timings = [_timings(run) for _, run in runs]
    workers = sorted({worker for each in timings for worker, _, _ in each.values()})
    units = {unit: number for number, unit in enumerate({**timings[0], **timings[1]}, 1)}
    for side, ((name, _), timed, colour) in enumerate(zip(runs, timings, COLOURS, strict=True)):
        label = name.replace("$", r"\$")
        by_worker = defaultdict(list)
        for worker, compute_s, budget_s in timed.values():
            by_worker[worker].append((compute_s, budget_s))
        for column, what in enumerate(("compute", "budget")):
            left.bar(
                [workers.index(worker) - 0.3 + 0.4 * side + 0.2 * column for worker in by_worker],
                [fmean(pair[column] for pair in pairs) for pairs in by_worker.values()],
                width=0.18,
                color=colour,
                alpha=0.35 if column else 1,
                label=f"{what}: {label}",
            )
        deviations_s = [compute_s - budget_s for _, compute_s, budget_s in timed.values()]
        style = {"marker": "ox"[side], "color": colour, "linestyle": "", "fillstyle": "none"}
        right.plot([units[unit] for unit in timed], deviations_s, label=f"run: {label}", **style)
    left.set_xticks(range(len(workers)), [worker.replace("$", r"\$") for worker in workers])
    left.set(title="Mean compute time beside budget", xlabel="worker", ylabel="seconds")
    left.margins(y=0.35)
    right.axhline(0, color="grey", linewidth=1)
    right.set(title="Deviation from budget: above 0 is an overrun", xlabel="unit")
    right.set_ylabel("compute - budget (seconds)")
    for panel in (left, right):
        panel.legend(fontsize="small")
    figure.savefig(path, format=kind, dpi=110)
