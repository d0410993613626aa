"""The comparison's tables, the same for the terminal and for the page."""

from collections.abc import Callable, Iterator, Sequence

from gpubus.model.units import counted
from gpubus.reports.clusters.options import Comparison, Figures, Option
from gpubus.reports.clusters.words import percent, time_in_words
from gpubus.reports.figures import Table

NOT_APPLICABLE = "-"
Row = tuple[object, ...]
_TIMES: dict[str, Callable[[Figures], float]] = {
    "time to finish, on average": lambda figures: figures.mean_jct_s,
    "half the jobs finish within": lambda figures: figures.median_jct_s,
    "19 in 20 finish within": lambda figures: figures.p95_jct_s,
    "wait for a GPU, on average": lambda figures: figures.mean_wait_s,
    "longest wait": lambda figures: figures.max_wait_s,
    "all the work is done after": lambda figures: figures.makespan_s,
}


def _columns(comparison: Comparison) -> dict[str, Option]:
    """Return every option under every order, by a short title. A cluster's orders are together."""
    by_cluster = zip(*comparison.rounds, strict=True)
    options = [option for its_orders in by_cluster for option in its_orders]
    if len(comparison.rounds) == 1:
        return {option.letter: option for option in options}
    return {f"{option.letter} {option.queue}": option for option in options}


def side_by_side(comparison: Comparison) -> Table:
    """Return the main table. A row whose other cells are empty is the title of the rows below."""
    titled = _columns(comparison)
    options = list(titled.values())
    blanks = [""] * len(options)
    own = [option.own_jobs for option in options]
    rows: list[Row] = [("jobs that it cannot run", *(f"{len(o.cannot_run):,}" for o in options))]
    if not comparison.runs_differ():
        rows += _time_rows(own, _TIMES)
    else:
        if same_jobs := comparison.same_jobs():
            rows.append(
                (f"Given the {counted(same_jobs, 'job')} that every option can run:", *blanks)
            )
            rows += _time_rows([option.same_jobs for option in options], _TIMES)
        rows.append(("Given all the jobs that it can run:", *blanks))
        rows.append(("jobs", *(f"{figures.jobs if figures else 0:,}" for figures in own)))
        means = {label: of for label, of in _TIMES.items() if label.endswith("on average")}
        rows += _time_rows(own, means)
    rows += _busy_rows(own)
    return Table(("option", *titled), rows)


def _time_rows(
    of_options: Sequence[Figures | None], times: dict[str, Callable[[Figures], float]]
) -> Iterator[Row]:
    for label, of in times.items():
        yield label, *(time_in_words(of(each)) if each else NOT_APPLICABLE for each in of_options)


def _busy_rows(of_options: Sequence[Figures | None]) -> Iterator[Row]:
    uses = [figures.utilization if figures else {} for figures in of_options]
    models = dict.fromkeys(model for use in uses for model in use)
    for model in models:
        name = model or ("other GPUs" if len(models) > 1 else "GPUs")
        cells = (percent(use[model]) if model in use else NOT_APPLICABLE for use in uses)
        yield f"{name} busy", *cells


def left_out(comparison: Comparison) -> Table:
    return Table(
        header=("option", "jobs", "because each"),
        rows=[
            (option.letter, f"{each['jobs']:,}", each["reason"])
            for option in comparison.options
            for each in option.why_not
        ],
    )


def speeds(comparison: Comparison) -> Table:
    """Return how long an hour of the trace's work was taken to need on each model."""
    rows: list[Row] = []
    for each in sorted(comparison.speeds, key=lambda each: -each.overall):
        shortest, longest = time_in_words(3600 / each.fastest), time_in_words(3600 / each.slowest)
        spread = "the same for all" if shortest == longest else f"{shortest} to {longest}"
        model = f"{each.model} (estimated)" if each.is_guess else each.model or "not named"
        rows.append((model, time_in_words(3600 / each.overall), spread))
    header = ("model", "an hour's work takes")
    if all(each.slowest == each.fastest for each in comparison.speeds):
        return Table(header, [(model, time) for model, time, _ in rows])
    return Table((*header, "from job to job"), rows)
