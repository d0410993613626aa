"""The steps of `gpubus doctor --deep`.

A job cannot ask for a particular GPU. So each host is sent as many one-GPU jobs as it has free
GPUs, and each job holds its GPU until all have reported: that way every free GPU gets one. All
hosts are tried at once. The doctor never waits for a busy GPU, and says that it skipped it.

The admin's jobs are not confined, but other users' are, and CUDA might work only for the former. So
in a cluster that has other users, some of the jobs ask to be confined.
"""

import time
from collections.abc import Callable, Iterator, Sequence

from gpubus.cluster.doctor.deep import verdicts
from gpubus.cluster.doctor.deep.jobs import POLL_S, Probe, ProbeJobs
from gpubus.cluster.doctor.deep.speeds import measure_models
from gpubus.cluster.doctor.deep.verdicts import GpuTrial
from gpubus.cluster.doctor.findings import Finding, failure
from gpubus.messages.hosts import GpuView, HostView
from gpubus.model.errors import GpubusError, InputError, Unreachable
from gpubus.model.job_variables import CONFINE_VARIABLE
from gpubus.model.text import some_of
from gpubus.model.units import counted

MEMORY_NOISE_BYTES = 64 * 2**20  # A display's use changes by this much. A context takes more.
SAMPLE_PATIENCE_S = 10.0
CONFINED = {CONFINE_VARIABLE.decode(): "1"}
SEE_ABOVE = "Mend what is reported above, or wait for GPUs to be free, and run this again."


class Examination:
    """One run of `gpubus doctor --deep`."""

    def __init__(self, jobs: ProbeJobs, tell: Callable[[str], None]) -> None:
        """`tell` is given a sentence before each step that takes a while."""
        self._jobs = jobs
        self._tell = tell
        self._trials: dict[tuple[str, int], GpuTrial] = {}  # By host and GPU index.
        self._why_not_granted: dict[str, str] = {}  # By host.

    def run(self, only: Sequence[str] = ()) -> Iterator[Finding]:
        """Examine the hosts that `only` names, or all of them."""
        known = self._jobs.hosts()
        if unknown := [name for name in only if name not in known]:
            raise InputError(f"there is no host named {unknown[0]}.\n`gpubus hosts` lists them.")
        chosen = [host for host in known.values() if not only or host.name in only]
        yield from filter(None, map(_why_no_job_can_run, chosen))
        hosts = [host for host in chosen if host.state == "up" and host.gpus]
        self._trials = {
            (host.name, view.gpu.index): GpuTrial(host=host.name, before=view)
            for host in hosts
            for view in host.gpus
        }
        yield from self._run_cold_jobs_and_cancel_them(hosts)
        self._run_warm_jobs(hosts)
        for trial in self._trials.values():
            why = self._why_not_granted.get(trial.host, "another job took it first")
            yield from verdicts.judge_gpu(trial, why)
        if not any(trial.cold for trial in self._trials.values()):
            fix = "Run it again when `gpubus hosts` shows a free GPU."
            yield Finding("granted GPU", "fail", "no GPU at all could be checked.", fix)
            return
        yield from measure_models(self._trials.values(), self._jobs)
        has_users = self._jobs.has_invited_users()
        if has_users:
            yield from self._run_confined_jobs(hosts)
        yield from self._all_reduce_within_hosts(hosts, env=CONFINED if has_users else {})
        yield from self._all_reduce_between_hosts(hosts)

    def _run_cold_jobs_and_cancel_them(self, hosts: list[HostView]) -> Iterator[Finding]:
        probes: list[Probe] = []
        for host in hosts:
            if free := sum(map(_is_free, host.gpus)):
                try:
                    probes += self._jobs.submit(["gpu"], [host], free, host=host.name)
                except Unreachable:
                    raise
                except GpubusError as error:
                    self._why_not_granted[host.name] = "its job was refused"
                    yield _refusal("granted GPU", host.name, error)._replace(host=host.name)
        if not probes:
            return
        self._tell(f"running a short job on {counted(len(probes), 'GPU')}.")
        self._jobs.await_reports(probes)
        for probe in probes:
            if trial := self._trial_of(probe):
                trial.cold = probe
            elif probe.job.spec.host and probe.job.reason:
                self._why_not_granted[probe.job.spec.host] = f"its job waited: {probe.job.reason}"
        self._see_memory_rise()
        stuck = self._jobs.cancel(probes)
        for trial in self._reported_trials():
            trial.outlived_cancel = trial.cold is not None and trial.cold.job.id in stuck
        self._see_memory_fall()

    def _see_memory_rise(self) -> None:
        """Wait for NVML samples that show each job's memory.

        Otherwise a sample from before a job might pass for one from after its cancel.
        """
        unseen = [
            each for each in self._reported_trials() if each.before.use.used_bytes is not None
        ]
        for trial, view in self._sample_until_empty(unseen):
            if _holds_more_than_before(trial, view):
                trial.held_bytes = view.use.used_bytes
                unseen.remove(trial)

    def _see_memory_fall(self) -> None:
        """Wait for the cancelled jobs' memory to be freed, and record any that is not."""
        holding = [trial for trial in self._reported_trials() if trial.held_bytes is not None]
        for trial, view in self._sample_until_empty(holding):
            if view.jobs and not trial.outlived_cancel:  # What is in use now is another job's.
                trial.held_bytes = None
            if trial.held_bytes is not None and _holds_more_than_before(trial, view):
                trial.left_bytes = view.use.used_bytes
            else:
                trial.left_bytes = None
                holding.remove(trial)

    def _sample_until_empty(self, trials: list[GpuTrial]) -> Iterator[tuple[GpuTrial, GpuView]]:
        """Yield each trial's latest view again and again, until the caller has removed them all."""
        give_up_at_s = time.monotonic() + SAMPLE_PATIENCE_S
        while trials and time.monotonic() < give_up_at_s:
            time.sleep(POLL_S)
            views = self._views()
            for trial in list(trials):
                if view := views.get((trial.host, trial.gpu.index)):
                    yield trial, view

    def _run_warm_jobs(self, hosts: list[HostView]) -> None:
        """Run the probe again, warm. It also looks for what is left of the cancelled jobs."""
        probes: list[Probe] = []
        for host in hosts:
            trials = [trial for trial in self._reported_trials() if trial.host == host.name]
            earlier = [name for trial in trials for name in _processes_of(trial)]
            probes += self._jobs.submit(
                ["gpu", *earlier], [host], len(trials), host=host.name, warm=True
            )
        if probes:
            self._tell("running the same job with a warm start.")
        self._jobs.await_reports(probes)
        self._jobs.cancel(probes)
        survivors: dict[str, list[str]] = {}  # By host.
        for probe in probes:
            if trial := self._trial_of(probe):
                trial.warm = probe
                if probe.reports:
                    survivors[trial.host] = probe.reports[0]["survivors"]
        for trial in self._reported_trials():
            if trial.host in survivors:
                trial.survivors = [n for n in _processes_of(trial) if n in survivors[trial.host]]

    def _run_confined_jobs(self, hosts: list[HostView]) -> Iterator[Finding]:
        """Run the probe once more on each host where it has worked without being confined."""
        probes: list[Probe] = []
        for host in hosts:
            trials = (trial for trial in self._reported_trials() if trial.host == host.name)
            if any(map(verdicts.worked_unconfined, trials)):
                probes += self._jobs.submit(["gpu"], [host], host=host.name, env=CONFINED)
        if probes:
            self._tell("running the same job confined, as other users' jobs are.")
        self._jobs.await_reports(probes)
        self._jobs.cancel(probes)
        for probe in probes:
            yield verdicts.judge_confined_job(probe, self._trial_of(probe))

    def _all_reduce_within_hosts(
        self, hosts: list[HostView], env: dict[str, str]
    ) -> Iterator[Finding]:
        gangs: list[tuple[str, list[GpuTrial], Probe]] = []
        for host in hosts:
            if sum(not view.gpu.mig for view in host.gpus) < 2:
                continue
            able = self._able_to_all_reduce(host)
            if len(able) < 2:
                detail = f"{host.name}: it needs two free GPUs on which the product was right."
                yield Finding("all-reduce", "skip", detail, SEE_ABOVE, host=host.name)
                continue
            arguments = ["all-reduce", _backend_for(able)]
            (probe,) = self._jobs.submit(
                arguments, [host], host=host.name, ranks=len(able), env=env
            )
            gangs.append((host.name, able, probe))
        self._await_gangs([probe for _, _, probe in gangs], "the GPUs of each host")
        for name, able, probe in gangs:
            ranks = f"{name}, between {len(able)} GPUs"
            yield verdicts.judge_all_reduce(ranks, _backend_for(able), probe)._replace(host=name)

    def _all_reduce_between_hosts(self, hosts: list[HostView]) -> Iterator[Finding]:
        """Run a gang on each VLAN, since ranks do not reach each other through routers."""
        all_hosts = self._jobs.hosts().values()
        for vlan in sorted({host.vlan for host in hosts}):
            peers = [host for host in hosts if host.vlan == vlan]
            if len(peers) < 2:
                continue
            # A gang cannot name its hosts, so it is sent to all that have a GPU free.
            takers = [host for host in all_hosts if host.vlan == vlan and _can_take_a_rank(host)]
            unfit = [host.name for host in takers if not self._able_to_all_reduce(host)]
            if unfit or len(takers) < 2:
                why = "it needs two hosts with a free GPU"
                if unfit:
                    why = f"a rank might land on {some_of(unfit)}, where no product was right"
                yield Finding(
                    "all-reduce", "skip", f"VLAN {vlan}, between hosts: {why}.", SEE_ABOVE
                )
                continue
            ranks = f"VLAN {vlan}, between {some_of([host.name for host in takers])}"
            backend = _backend_for([t for host in takers for t in self._able_to_all_reduce(host)])
            try:
                (probe,) = self._jobs.submit(
                    ["all-reduce", backend], takers, vlan=vlan, nodes=len(takers)
                )
            except Unreachable:
                raise
            except GpubusError as error:
                yield _refusal("all-reduce", ranks, error)
                continue
            self._await_gangs([probe], f"the hosts of VLAN {vlan}")
            yield verdicts.judge_all_reduce(ranks, backend, probe)

    def _await_gangs(self, probes: list[Probe], between: str) -> None:
        if probes:
            self._tell(f"running an all-reduce between {between}.")
        self._jobs.await_reports(probes)
        self._jobs.cancel(probes)

    def _able_to_all_reduce(self, host: HostView) -> list[GpuTrial]:
        return [
            trial
            for trial in self._reported_trials()
            if trial.host == host.name and not trial.gpu.mig and _has_computed(trial)
        ]

    def _reported_trials(self) -> list[GpuTrial]:
        return [trial for trial in self._trials.values() if trial.cold and trial.cold.reports]

    def _trial_of(self, probe: Probe) -> GpuTrial | None:
        """Return the trial of the GPU that the probe was granted, if it was granted one."""
        if not probe.job.leases:
            return None
        lease = probe.job.leases[0]
        return self._trials.get((lease.host, lease.gpus[0]))

    def _views(self) -> dict[tuple[str, int], GpuView]:
        hosts = self._jobs.hosts().values()
        return {(host.name, view.gpu.index): view for host in hosts for view in host.gpus}


def _why_no_job_can_run(host: HostView) -> Finding | None:
    if host.state == "silent":
        fix = f"Run `gpubus doctor` there. If it is gone for good: gpubus forget {host.name}"
        return Finding("granted GPU", "fail", f"{host.name} is silent.", fix, host=host.name)
    if host.is_set_aside:
        detail = f"{host.name} is set aside: {host.reason}."
        fix = f"Mend it, then: gpubus resume {host.name}"
        return Finding("granted GPU", "fail", detail, fix, host=host.name)
    if host.state == "draining":
        fix = f"To check it, first run: gpubus resume {host.name}"
        return Finding("granted GPU", "skip", f"{host.name} is draining.", fix, host=host.name)
    if not host.gpus:
        fix = "If it should have one, run `gpubus doctor` there."
        return Finding("granted GPU", "skip", f"{host.name} has no GPU.", fix, host=host.name)
    return None


def _refusal(check: str, subject: str, error: GpubusError) -> Finding:
    finding = failure(check, error, "`gpubus hosts` shows what each host offers.")
    return finding._replace(detail=f"{subject}: the job was refused: {finding.detail}")


def _is_free(view: GpuView) -> bool:
    return not view.jobs and not view.use.blocked


def _can_take_a_rank(host: HostView) -> bool:
    return host.state == "up" and any(_is_free(view) and not view.gpu.mig for view in host.gpus)


def _holds_more_than_before(trial: GpuTrial, view: GpuView) -> bool:
    before_bytes = trial.before.use.used_bytes or 0
    return (view.use.used_bytes or 0) > before_bytes + MEMORY_NOISE_BYTES


def _processes_of(trial: GpuTrial) -> list[str]:
    return trial.cold.reports[0]["processes"] if trial.cold else []


def _has_computed(trial: GpuTrial) -> bool:
    return bool(trial.cold and trial.cold.reports[0].get("product", {}).get("is_right"))


def _backend_for(trials: list[GpuTrial]) -> str:
    return "gloo" if any(trial.gpu.emulated for trial in trials) else "nccl"
