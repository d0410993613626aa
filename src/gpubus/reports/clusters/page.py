"""Lays a comparison out as one page: the conclusion first, and then the evidence for it.

Its bars are plain HTML, so that their labels stay readable on a phone and on paper.
"""

from collections.abc import Iterable, Sequence

from gpubus.model.units import counted
from gpubus.reports.clusters import tables
from gpubus.reports.clusters.conclusion import Race, conclude, races
from gpubus.reports.clusters.options import Comparison
from gpubus.reports.clusters.words import percent, time_in_words
from gpubus.reports.figures import Table
from gpubus.reports.page import document
from gpubus.reports.svg import text

TITLE = "Which GPUs should we buy?"
_RUNNING, _WAITING, _BUSY = "s0", "s1", "s2"  # Colours in the style sheet.
_TIME_TO_FINISH = (
    "A job's time to finish runs from when it is sent in until it ends, so it includes the wait."
)
_METHOD = (
    "Each job comes at the same moment as it did, whatever the GPUs. In real life, people send in "
    "more work when the queue is short.",
    "Prices, power and breakdowns are not counted. Set the times above against the quotes.",
)


def clusters_page(comparison: Comparison) -> str:
    sections = [
        _conclusion(comparison),
        _options(comparison),
        _how_soon(comparison),
        _how_busy(comparison),
        _section(
            "All the figures", _table(tables.side_by_side(comparison)), _note(_TIME_TO_FINISH)
        ),
        _left_out(comparison),
        _assumptions(comparison),
    ]
    return document(TITLE, {}, (), filter(None, sections), more_style="clusters/page.css")


def _section(title: str, *parts: str) -> str:
    return f'<section class="wide"><h2>{text(title)}</h2>{"".join(parts)}</section>'


def _paragraphs(sentences: Iterable[str], kind: str = "plain") -> str:
    return "".join(f'<p class="{kind}">{text(each)}</p>' for each in sentences)


def _note(sentence: str) -> str:
    return _paragraphs([sentence], "note")


def _table(cells: Table, kind: str = "figures") -> str:
    head = "".join(f"<th>{text(cell)}</th>" for cell in cells.header)
    rows = []
    for label, *values in cells.rows:
        if any(values):
            rows.append("".join(f"<td>{text(cell)}</td>" for cell in (label, *values)))
        else:
            rows.append(f'<th class="group" colspan="{len(cells.header)}">{text(label)}</th>')
    body = "".join(f"<tr>{row}</tr>" for row in (head, *rows))
    return f'<div class="scrolls"><table class="{kind}">{body}</table></div>'


def _bar(label: str, value: str, parts: Sequence[tuple[str, float]]) -> str:
    """Return a bar whose `parts` each have a colour and a fraction of the full width."""
    boxes = "".join(f'<i class="{colour}" style="width:{part:.2%}"></i>' for colour, part in parts)
    caption = f"<span>{text(label)}</span><b>{text(value)}</b>"
    return f'<div class="bar">{caption}<div>{boxes}</div></div>'


def _conclusion(comparison: Comparison) -> str:
    conclusion = conclude(comparison)
    return (
        f'<section class="wide answer"><h2>{text(conclusion.verdict)}</h2>'
        f"{_paragraphs(conclusion.reasons)}{_paragraphs(conclusion.cautions, 'warning')}</section>"
    )


def _options(comparison: Comparison) -> str:
    period = f", sent in over {time_in_words(comparison.period_s)}" if comparison.period_s else ""
    record = "this cluster's own history" if comparison.trace == "live" else comparison.trace
    method = (
        f"A simulation played the {counted(comparison.jobs, 'job')} of {record}{period}, "
        "on each of these."
    )
    rows: list[tuple[object, ...]] = [
        (option.letter, option.hardware, option.spec) for option in comparison.options
    ]
    options = _table(Table(("option", "GPUs", "given as"), rows), "words")
    return _section("The options", _paragraphs([method]), options)


def _how_soon(comparison: Comparison) -> str:
    charts = [_race_chart(race) for race in races(comparison)]
    legend = f'<ul><li class="{_WAITING}">waiting</li><li class="{_RUNNING}">running</li></ul>'
    return _section("How soon a job is finished", *charts, legend) if charts else ""


def _race_chart(race: Race) -> str:
    longest_s = max(figures.mean_jct_s for _, figures in race.timed) or 1
    bars = []
    for option, figures in sorted(race.timed, key=lambda each: each[0].letter):
        waiting = figures.mean_wait_s / longest_s
        running = max(figures.mean_jct_s / longest_s - waiting, 0)
        label = f"{option.letter}: {option.gpus}"
        if race.scope and option.cannot_run:
            label += f" (cannot run {counted(len(option.cannot_run), 'other job')})"
        parts = [(_WAITING, waiting), (_RUNNING, running)]
        bars.append(_bar(label, time_in_words(figures.mean_jct_s), parts))
    scope = f"{race.scope}, on average." if race.scope else "On average."
    return _note(f"{scope} Shorter is better.") + "".join(bars)


def _how_busy(comparison: Comparison) -> str:
    bars = []
    for option in comparison.options:
        utilization = option.own_jobs.utilization if option.own_jobs else {}
        unnamed = "other GPUs" if len(utilization) > 1 else "GPUs"
        for model, busy in utilization.items():
            label = f"{option.letter}: {model or unnamed}"
            bars.append(_bar(label, percent(busy), [(_BUSY, min(busy, 1))]))
    note = _note(
        "The part of the time for which they were in use, until the option had finished all the "
        "jobs that it can run. Busy GPUs are good value, but they leave no room for more work."
    )
    return _section("How busy the GPUs are", note, *bars) if bars else ""


def _left_out(comparison: Comparison) -> str:
    title = "What cannot run at all"
    table = tables.left_out(comparison)
    if not table.rows:
        return _section(title, _paragraphs(["Nothing. Every option can run every job."]))
    return _section(title, _table(table, "words"))


def _assumptions(comparison: Comparison) -> str:
    unusable = [
        f"Left out for every option: {counted(each['jobs'], 'job')} that {each['reason']}."
        if each["jobs"] == 1
        else f"Left out for every option: {each['jobs']:,} jobs, each of which {each['reason']}."
        for each in comparison.unusable
    ]
    speeds = ""
    if any(each.model for each in comparison.speeds):
        speeds = _note("An hour's work is what took an hour in the record of the jobs.")
        speeds = _table(tables.speeds(comparison), "words") + speeds
    sentences = _paragraphs([*comparison.assumptions, *unusable, *_METHOD])
    return _section("What was assumed", speeds, sentences)
