"""Chooses the model of GPU for a job that could start on several, and says why.

The job takes the model on which it is expected to finish soonest. There are four exceptions:

1. GPUs on a VLAN that others own are a last resort, however fast they are.
2. Models whose speeds are within `TIE` of each other count as equal. Other things then
   decide: where its folder is, its VLAN, the smallest GPU, and the placement rule.
3. GPUs that other jobs cannot do without are left to them (`queue/large_gpus.py`), unless the
   job is predicted to pass its time limit elsewhere.
4. A command that is run again and again is sent once or twice to a model that it has hardly run on
   (`speeds/model_trials.py`).

A job of several GPUs goes at the pace of its slowest. It gets GPUs of one model, unless a mixed set
would be `MIXING_GAIN` times as fast, or no model has enough.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from gpubus.messages.jobs import Job
from gpubus.services.scheduler.capacity.placement import Place
from gpubus.services.scheduler.capacity.placement_rules import Offer
from gpubus.services.scheduler.capacity.pool import ON_OTHERS_VLAN
from gpubus.services.scheduler.speeds.knowledge import Estimate
from gpubus.services.scheduler.speeds.model_trials import ModelTrials
from gpubus.services.scheduler.state.cluster import ClusterState

TIE = 1.05
MIXING_GAIN = 1.3
UNKNOWN_RUN_S = 3600.0  # What a job is taken to need when nothing like it has run.

_BASIS_IN_WORDS = {
    "progress": "this command's steps a second",
    "run_time": "this command's run times",
    "similar": "the runs of similar commands",
    "general": "the models' general speeds",
}


class Choice(NamedTuple):
    """Where a job's ranks go, and why there. There are no places if the job does not fit."""

    places: Sequence[Place]
    reason: str | None = None


class Fit(NamedTuple):
    """Where a job would go among the GPUs of some models, and the best offer there."""

    places: Sequence[Place]
    offer: Offer


class _Option(NamedTuple):
    model: str  # The slowest of its GPUs' models.
    speed: float
    fit: Fit
    is_mixed: bool = False


FitAmong = Callable[[frozenset[str]], Fit | None]


class ModelChooser:
    """Makes the choice for one granting cycle after another."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._trials = ModelTrials(state.speeds, state.jobs)

    def choose(self, job: Job, fit_among: FitAmong, now_s: float) -> Choice:
        """Return the best place for the job. `fit_among` tries it on the GPUs of some models."""
        estimate = self._state.speeds.of(job)
        options = list(self._options(job, estimate, fit_among))
        not_borrowed = [each for each in options if each.fit.offer.distance != ON_OTHERS_VLAN]
        if not_borrowed and not_borrowed[0] is not options[0]:
            reason = f"the free {options[0].model} is on a VLAN that others own"
            return Choice(_best_of(not_borrowed, job).fit.places, reason)
        options = not_borrowed or options
        if not options:
            return Choice(places=())
        if len(options) == 1:
            return Choice(options[0].fit.places, _why_the_only_one(options[0]))

        best = _best_of(options, job)
        if kept := self._leave_large_gpus(job, best, options, now_s):
            return kept
        for option in options:
            if option is not best and self._is_due_a_trial(job, best, option, now_s):
                self._trials.on_begun(job, option.model)
                reason = f"to learn how fast this command is on {option.model}"
                return Choice(option.fit.places, reason)
        return Choice(best.fit.places, _why_the_best(best, options, estimate))

    def _options(self, job: Job, estimate: Estimate, fit_among: FitAmong) -> Iterator[_Option]:
        """Yield an option for each model that has room, and for a mixed set that is faster."""
        free_models = self._state.pool.free_models()
        so_far: list[str] = []
        has_option = False
        for model, speed in estimate.speeds.items():
            if model not in free_models:
                continue
            so_far.append(model)
            may_mix = not has_option and len(so_far) > 1 and job.spec.total_gpus() > 1
            if fit := fit_among(frozenset({model})):
                has_option = True
                yield _Option(model, speed, fit)
            elif may_mix and (fit := fit_among(frozenset(so_far))):
                has_option = True
                yield _Option(model, speed, fit, is_mixed=True)

    def _leave_large_gpus(
        self, job: Job, best: _Option, options: list[_Option], now_s: float
    ) -> Choice | None:
        """Return the fastest option that spares the best one's GPUs, if other jobs need those."""
        state = self._state
        for option in options:
            if option is best or self._run_s(job, option, now_s) > (job.spec.time_s or inf):
                continue
            why_kept = state.large_gpus.why_kept(
                best.fit.places,
                option.fit.places,
                run_s=self._run_s(job, best, now_s) or UNKNOWN_RUN_S,
                slowdown=best.speed / option.speed,
                now_s=now_s,
            )
            if why_kept:
                when = "are waiting" if why_kept == "waiting" else "are likely to come"
                reason = f"{best.model} is kept free, since jobs that need it {when}"
                return Choice(option.fit.places, reason)
        return None

    def _is_due_a_trial(self, job: Job, best: _Option, option: _Option, now_s: float) -> bool:
        if option.is_mixed or not self._trials.is_due(job, option.model, instead_of=best.model):
            return False
        run_s = self._run_s(job, option, now_s)
        return not self._state.large_gpus.why_kept(
            option.fit.places, best.fit.places, run_s=run_s, slowdown=1.0, now_s=now_s
        )

    def _run_s(self, job: Job, option: _Option, now_s: float) -> float:
        return self._state.predictor.predict_s(job, now_s) / option.speed


def _best_of(options: list[_Option], job: Job) -> _Option:
    """Return the fastest option, or of those that are as good as the fastest, the best offer."""

    def worth(option: _Option) -> float:
        return option.speed / MIXING_GAIN if option.is_mixed else option.speed

    def preference(option: _Option) -> tuple[bool, bool, Offer]:
        needs_a_copy = option.fit.places[0].host.name not in job.resumes_on()
        return option.is_mixed, needs_a_copy, option.fit.offer

    enough = max(map(worth, options)) / TIE
    as_good = (option for option in options if worth(option) >= enough)
    return min(as_good, key=preference)


def _why_the_only_one(option: _Option) -> str:
    if option.is_mixed:
        return "no one model had enough free GPUs for it"
    return "no other model had room for it"


def _why_the_best(best: _Option, options: list[_Option], estimate: Estimate) -> str:
    rival = next(option for option in options if option is not best)
    if rival.is_mixed and rival.speed >= best.speed:
        return "it has GPUs of one model there, and mixed ones would be little faster"
    if best.speed <= rival.speed * TIE:
        return f"{rival.model} is no faster for it, so its size and the placement rule decided"
    bases = (estimate.bases[best.model], estimate.bases[rival.model])
    weakest_basis = max(bases, key=list(_BASIS_IN_WORDS).index)
    return (
        f"it is the fastest that was free: {best.speed / rival.speed:.1f} times as fast as "
        f"{rival.model}, going by {_BASIS_IN_WORDS[weakest_basis]}"
    )
