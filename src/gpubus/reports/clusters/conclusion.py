"""Says which option is best, by how much, and what the reader should be wary of."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpubus.model.units import counted
from gpubus.reports.clusters.options import (
    ABOUT_EQUAL,
    Comparison,
    Figures,
    Option,
    ranked,
)
from gpubus.reports.clusters.words import listed, number_in_words, percent, time_in_words

# An option falls behind if its jobs still queue for this part of the trace's period after its end.
FALLS_BEHIND = 0.25
TYPICAL_GAP = 1.25  # Medians that contradict the means by this factor are worth a caution.
FEWEST_JOBS = 30  # Fewer than these are too few to judge by.
Timed = Sequence[tuple[Option, Figures]]  # Options that ran the same jobs, the quickest first.


class Race(NamedTuple):
    """Some options' times on the very same jobs."""

    timed: Timed
    scope: str  # Says which jobs those are, unless every option can run the same ones.


class Conclusion(NamedTuple):
    verdict: str
    reasons: list[str]
    cautions: list[str]


def conclude(comparison: Comparison) -> Conclusion:
    reasons = list(_what_cannot_run(comparison))
    for race in races(comparison):
        reasons.append(f"{_how_soon(race)} {_how_long_people_wait(race.timed)}")
    reasons += _under_other_orders(comparison)
    verdict = " ".join([_verdict(comparison.options), *_quicker_but_lacking(comparison.options)])
    return Conclusion(verdict, reasons, list(_cautions(comparison)))


def races(comparison: Comparison) -> list[Race]:
    """Return the fair comparisons of times that there are, the one that matters most first."""
    everyone = _timed_on_the_same_jobs(comparison.options)
    if not comparison.runs_differ():
        return [Race(everyone, scope="")] if everyone else []
    found = []
    if len(fullest := _timed_on_their_own_jobs(comparison.options)) > 1:
        letters = listed(sorted(option.letter for option, _ in fullest))
        jobs = counted(fullest[0][1].jobs, "job")
        found.append(Race(fullest, scope=f"Given the {jobs} that {letters} can run"))
    if everyone:
        jobs = counted(comparison.same_jobs(), "job")
        found.append(Race(everyone, scope=f"Given only the {jobs} that every option can run"))
    return found


def _timed_on_the_same_jobs(options: Sequence[Option]) -> Timed:
    timed = [(option, option.same_jobs) for option in options if option.same_jobs]
    return sorted(timed, key=lambda each: each[1].mean_jct_s)


def _timed_on_their_own_jobs(options: Sequence[Option]) -> Timed:
    """Return the best option, with the others that run exactly the jobs that it does."""
    best_first = ranked(options)
    return [
        (option, option.own_jobs)
        for option in best_first
        if option.own_jobs and option.cannot_run == best_first[0].cannot_run
    ]


def _leaders(timed: Timed) -> list[Option]:
    """Return the quickest option, with those that are about as quick."""
    within_s = ABOUT_EQUAL * timed[0][1].mean_jct_s
    return [option for option, figures in timed if figures.mean_jct_s <= within_s]


def _named(options: Sequence[Option]) -> str:
    """Return the options as the subject of a sentence, where a bare "A" would be misread."""
    names = listed(sorted(option.name() for option in options))
    return f"Option {names}" if len(options) == 1 else f"Options {names}"


def _verdict(options: Sequence[Option]) -> str:
    fullest = _timed_on_their_own_jobs(options)
    if not fullest:
        return "None of these options can run any of the jobs."
    best = fullest[0][0]
    if any(not best.cannot_run <= option.cannot_run for option in options):
        return (
            "No option can run all the jobs that the others can, "
            "so the choice depends on which jobs matter most."
        )
    leaders = _leaders(fullest)
    names = _named(leaders)
    if len(fullest) == len(options):
        if len(leaders) > 1:
            return f"{names} finish jobs about equally soon, so let the price decide."
        return f"{names} finishes jobs {'soonest' if len(options) > 2 else 'sooner'}."
    work = "the most jobs" if best.cannot_run else "all the jobs"
    if len(fullest) == 1:
        return f"{names} runs {work}." if best.cannot_run else f"Only {best.name()} can run {work}."
    if len(leaders) > 1:
        return f"{names} can run {work}, and finish them about equally soon."
    return f"Of the options that can run {work}, {best.name()} finishes them soonest."


def _quicker_but_lacking(options: Sequence[Option]) -> Iterator[str]:
    """Name the option that is clearly quickest on the same jobs, if it runs fewer than the best."""
    if timed := _timed_on_the_same_jobs(options):
        fewest = min(len(option.cannot_run) for option in options)
        leaders = _leaders(timed)
        if all(len(option.cannot_run) > fewest for option in leaders):
            lacking = percent(leaders[0].work_left_out)
            yield f"{_named(leaders[:1])} is quicker, but cannot do {lacking} of the work."


def _what_cannot_run(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence for each set of jobs that some options cannot run."""
    alike: dict[frozenset[int], list[Option]] = {}
    for option in comparison.options:
        if option.cannot_run:
            alike.setdefault(option.cannot_run, []).append(option)
    for jobs, options in alike.items():
        first = options[0]
        names = _named(options)
        if len(jobs) == comparison.jobs:
            sentence = f"{names} cannot run any of the jobs."
        else:
            sentence = (
                f"{names} cannot run {len(jobs):,} of the {comparison.jobs:,} jobs at all. "
                f"That is {percent(first.work_left_out)} of the work."
            )
        reasons = {each["reason"] for option in options for each in option.why_not}
        if len(reasons) == 1:
            sentence += f" {'The job' if len(jobs) == 1 else 'Each'} {reasons.pop()}."
        yield sentence


def _how_soon(race: Race) -> str:
    best, quickest = race.timed[0]
    leaders = _leaders(race.timed)
    opening = f"{race.scope}, a job" if race.scope else "A job"
    time = time_in_words(quickest.mean_jct_s)
    sentences = [f"{opening} on {best.letter} is finished {time} after it is sent in, on average."]
    if len(leaders) > 1:
        sentences.append(f"It is about the same on {listed([o.letter for o in leaders[1:]])}.")
    for option, figures in race.timed[len(leaders) :]:
        later_s = figures.mean_jct_s - quickest.mean_jct_s
        if 0 < 2 * quickest.mean_jct_s <= figures.mean_jct_s:
            ratio = f"{number_in_words(figures.mean_jct_s / quickest.mean_jct_s)} times as quick"
        else:
            ratio = f"{percent(later_s / figures.mean_jct_s)} less time"
        sentences.append(
            f"On {option.name()} that takes {time_in_words(figures.mean_jct_s)}, "
            f"so {best.letter} is {time_in_words(later_s)} sooner ({ratio})."
        )
    return " ".join(sentences)


def _how_long_people_wait(timed: Timed) -> str:
    if all(figures.max_wait_s == 0 for _, figures in timed):
        return "None of those jobs ever has to wait for a free GPU."
    waits = [f"{time_in_words(each.mean_wait_s)} on {option.letter}" for option, each in timed]
    return f"Of that time, waiting for a free GPU takes {listed(waits)}."


def _under_other_orders(comparison: Comparison) -> Iterator[str]:
    first, *others = comparison.rounds
    if not others or not (fullest := _timed_on_their_own_jobs(first)):
        return
    sentences = [f"These figures are for the queue order {first[0].queue}."]
    at_first = {option.letter for option in _leaders(fullest)}
    for options in others:
        timed = _timed_on_their_own_jobs(options)
        best, figures = timed[0]
        letters = sorted(option.letter for option in _leaders(timed))
        answer = "is the same" if set(letters) == at_first else "changes"
        who = f"{listed(letters)} are about equal" if len(letters) > 1 else f"{best.letter} is best"
        time = time_in_words(figures.mean_jct_s)
        sentences.append(f"Under {best.queue} the answer {answer}: {who}, at {time} a job.")
    yield " ".join(sentences)


def _cautions(comparison: Comparison) -> Iterator[str]:
    options = comparison.options
    speeds = comparison.speeds
    if len(speeds) > 1 and all(each.slowest == each.fastest == 1 for each in speeds):
        yield (
            "Every model of GPU was taken to be equally fast, so this compares only their number "
            "and their size. Give their speeds with --speeds."
        )
    elif guessed := [each.model for each in speeds if each.is_guess]:
        yield (
            f"These jobs have not been timed on {listed(guessed)}, so their speed there is an "
            "estimate. Before you buy, time a typical job on a rented one."
        )
    if not comparison.same_jobs() and any(option.own_jobs for option in options):
        yield "There is no job that all the options can run, so their times cannot all be compared."
    if len({option.queue for option in options}) > 1:
        orders = listed([f"{option.queue} on {option.letter}" for option in options])
        yield (
            f"The options differ in their queue order too: {orders}. "
            "To compare the GPUs alone, give one with --queue."
        )
    for race in races(comparison)[:1]:
        _, figures = race.timed[0]
        if figures.jobs < FEWEST_JOBS:
            jobs = counted(figures.jobs, "job")
            yield f"The times rest on only {jobs}. Other jobs might well give another answer."
        yield from _typical_job_differs(race.timed)
    yield from _falling_behind(options)


def _typical_job_differs(timed: Timed) -> Iterator[str]:
    best, quickest = timed[0]
    option, figures = min(timed, key=lambda each: each[1].median_jct_s)
    if TYPICAL_GAP * figures.median_jct_s < quickest.median_jct_s:
        yield (
            f"The typical job does better on {option.letter}. Half the jobs are finished within "
            f"{time_in_words(figures.median_jct_s)} on {option.letter}, and within "
            f"{time_in_words(quickest.median_jct_s)} on {best.letter}."
        )


def _falling_behind(options: Sequence[Option]) -> Iterator[str]:
    behind = []
    for option in options:
        if figures := option.own_jobs:
            late_s = figures.last_start_s - figures.last_submit_s
            # Jobs that all came within one job's run time have no rate to keep up with.
            is_steady = figures.last_submit_s > figures.mean_jct_s - figures.mean_wait_s
            if is_steady and late_s > FALLS_BEHIND * figures.last_submit_s:
                behind.append((option, time_in_words(late_s)))
    if behind:
        delays = listed([f"{late} on {option.letter}" for option, late in behind])
        yield (
            f"{_named([option for option, _ in behind])} cannot keep up with this much work. "
            f"After the last job is sent in, jobs are still waiting to start for {delays}. "
            "If work kept coming at this rate, the waits would keep growing."
        )
