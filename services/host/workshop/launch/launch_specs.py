"""Turns a lease into the `LaunchSpec` that a keeper needs: a command, a folder and variables."""

import json
import os
import sys
from functools import lru_cache

from gpubus.home import rootproof
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.hosts import Gpu
from gpubus.messages.members import BUS_VARIABLE
from gpubus.messages.outcomes import Metrics, Outcome, Work
from gpubus.messages.records import from_plain
from gpubus.messages.specs import JobSpec, unpack_env
from gpubus.model import job_variables, synthetic_speeds
from gpubus.model.elastic import ADDRESS_VARIABLE
from gpubus.model.job_scripts import FOLDER_VARIABLE
from gpubus.services.host.keeper.folder import uptime_s
from gpubus.services.host.keeper.protocol import TOKEN_VARIABLE, LaunchSpec
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.facts import HostFacts
from gpubus.services.host.workshop.files.layout import Layout, jobs_part_of
from gpubus.services.host.workshop.launch import threads
from gpubus.services.host.workshop.launch.tokens import lease_token
from gpubus.services.host.workshop.progress.metrics_file import METRICS_FILE

SYNTHETIC_ARGV = (os.fsencode(sys.executable), b"-m", b"gpubus.train.synthetic")
RENDEZVOUS_ARGV = (os.fsencode(sys.executable), b"-m", b"gpubus.train.rendezvous")
STDIN_PATIENCE_S = 600.0  # How long a job waits for input while no `gpubus run` is sending it.
_SYNTHETIC_INHERITS = (b"PATH", b"HOME", b"LD_LIBRARY_PATH", b"PYTHONPATH", b"TMPDIR")
# A shell's job only waits. Its exec server starts the shell, once a terminal asks for that.
_WAITING_ARGV = (b"/bin/sh", b"-c", b"trap exit TERM; while :; do sleep 3600 & wait; done 2>&-")
_ARRAY_INDEX = b"GPUBUS_ARRAY_INDEX"
_GIT_COMMIT = b"GPUBUS_GIT_COMMIT"
_GIT_DIRTY = b"GPUBUS_GIT_DIRTY"


def synthetic_env() -> dict[bytes, bytes]:
    """Return the environment of a job that runs our own code, taken from this process's."""
    inherited = {key: os.environb[key] for key in _SYNTHETIC_INHERITS if key in os.environb}
    return {**inherited, b"OMP_NUM_THREADS": b"1", b"PYTHONUNBUFFERED": b"1"}


class LaunchSpecBuilder:
    """Builds the launch specs of one workshop's jobs."""

    def __init__(self, layout: Layout, facts: HostFacts) -> None:
        self._layout = layout
        self._facts = facts
        self._gpus = {gpu.index: gpu for gpu in facts.gpus}
        # Most jobs come with the same environment as the job before.
        self._unpack_env = lru_cache(1)(unpack_env)

    def token(self, lease: LeaseRecord) -> str:
        """Return the mark by which the lease's processes can be found if their keeper dies."""
        return lease_token(self._facts.ledger, lease.number)

    def synthetic(self, lease: LeaseRecord, grant: LeaseGrant) -> LaunchSpec:
        """Return a synthetic job's launch, with no variable or folder of its submitter's in it."""
        options = [
            b"--budget=%r" % grant.spec.budget_s,
            b"--since=%r" % uptime_s(),
            b"--share=%r" % self._facts.work_share,
        ]
        models = (self._gpus[index].model_name() for index in lease.gpus)
        if speed := synthetic_speeds.speed_on(models, grant.env):
            options.append(b"--speed=%r" % speed)
        spec = grant.spec._replace(argv=(*SYNTHETIC_ARGV, *options))
        return self.build(lease, grant._replace(spec=spec, env=b""), b"/", synthetic_env())

    def rendezvous(self, lease: LeaseRecord, grant: LeaseGrant) -> LaunchSpec:
        """Return the launch of the server through which an elastic gang's ranks find each other."""
        spec = grant.spec._replace(argv=RENDEZVOUS_ARGV)
        return self.build(lease, grant._replace(spec=spec), b"/", synthetic_env())

    def build(
        self, lease: LeaseRecord, grant: LeaseGrant, cwd: bytes, base: dict[bytes, bytes]
    ) -> LaunchSpec:
        """Return the launch of the grant's command in `cwd`.

        The job's environment is `base`, overlaid with the grant's variables and then with gpubus's
        own.
        """
        spec = grant.spec
        env = base | self._unpack_env(grant.env)
        env.pop(rootproof.VARIABLE, None)
        # A job that submits another job passes these on, and they are not true of the new job.
        env.pop(b"GPUBUS_GPU_MEMORY", None)
        env.pop(b"GPUBUS_GPU_MODEL", None)
        env.pop(ADDRESS_VARIABLE.encode(), None)
        env.pop(_GIT_COMMIT, None)
        env.pop(_GIT_DIRTY, None)
        if spec.git:
            env[_GIT_COMMIT] = spec.git.commit.replace("\0", "").encode()
            env[_GIT_DIRTY] = b"1" if spec.git.dirty else b"0"
        if spec.array_index is None and _ARRAY_INDEX not in spec.env_names:
            env.pop(_ARRAY_INDEX, None)
        thread_count = threads.count_for(lease, spec, self._facts)
        # A host of release 0.2 does not tell its runners of its cores.
        thread_variables = threads.defaults(thread_count, spec, env) if self._facts.cpus else {}
        ulimits = self._ulimits(env.pop(job_variables.ULIMITS_VARIABLE, b""), spec)
        if lease.has_snapshot:
            env = job_variables.anchored_in(cwd, env) | {b"PWD": cwd}
        # Output is a pipe, where Python would otherwise hold a training's lines for hours.
        unbuffered = {} if b"PYTHONUNBUFFERED" in env else {b"PYTHONUNBUFFERED": b"1"}
        env = job_variables.with_additions(env, thread_variables | unbuffered)
        env.update(
            {k.encode(): v.encode() for k, v in self._gpubus_variables(lease, grant).items()}
        )
        folder = self._layout.folder(lease).path
        jobs_part = jobs_part_of(folder, is_confined=grant.is_confined)
        env[FOLDER_VARIABLE.encode()] = os.fsencode(jobs_part)
        if not lease.synthetic:
            env[b"GPUBUS_METRICS"] = os.fsencode(f"{jobs_part}/{METRICS_FILE}")
        is_first_rank = grant.rank is None or grant.rank.number == 0
        is_shell = spec.interactive == "shell"
        reads_input = spec.stdin and is_first_rank and not lease.is_build
        return LaunchSpec(
            folder=folder,
            job_id=lease.job_id,
            argv=list(_WAITING_ARGV if is_shell else spec.argv),
            shell_argv=[word.decode("latin-1") for word in spec.argv] if is_shell else None,
            env=env,
            cwd=cwd,
            umask=spec.umask,
            time_s=spec.time_s,
            grace_s=spec.grace_s,
            log_limit_bytes=self._facts.log_limit_bytes,
            has_term=bool(lease.term_s),
            threads=thread_count if len(thread_variables) == len(threads.VARIABLES) else 0,
            ulimits=ulimits,
            stdin_patience_s=STDIN_PATIENCE_S if reads_input else None,
        )

    def _ulimits(self, packed: bytes, spec: JobSpec) -> dict[str, int]:
        """Return the submitter's soft limits. Some apply only on the submitter's own machine."""
        wanted: tuple[str, ...] = job_variables.PORTABLE_ULIMITS
        if spec.origin == self._facts.machine:
            wanted += job_variables.LOCAL_ULIMITS
        return job_variables.unpack_ulimits(packed, wanted)

    def with_reported_work(self, lease: LeaseRecord, outcome: Outcome) -> Outcome:
        """Add what a synthetic job says that it did. Its only output is that line of JSON."""
        try:
            with open(f"{self._layout.folder(lease).path}/stdout.0", "rb") as output:
                report = json.load(output)
            work, metrics = from_plain(Work, report), from_plain(Metrics, report)
        except (OSError, ValueError):
            return outcome
        return outcome._replace(work=work, metrics=metrics if metrics.steps_per_s else None)

    def real_gpus(self, lease: LeaseRecord, grant: LeaseGrant) -> list[Gpu]:
        """Return the GPUs that CUDA should show to the lease's job."""
        # A rank sees all its gang's GPUs on this host, and picks its own by LOCAL_RANK.
        visible = grant.rank.local_gpus if grant.rank else lease.gpus
        return [self._gpus[index] for index in visible if not self._gpus[index].emulated]

    def _gpubus_variables(self, lease: LeaseRecord, grant: LeaseGrant) -> dict[str, str]:
        real = self.real_gpus(lease, grant)
        share = {"GPUBUS_GPU_MEMORY": str(lease.gpu_memory_bytes)} if lease.gpu_memory_bytes else {}
        models = dict.fromkeys(filter(None, (self._gpus[index].model for index in lease.gpus)))
        model = {"GPUBUS_GPU_MODEL": ",".join(models)} if models else {}
        return {
            **share,
            **model,
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # So that CUDA counts GPUs as NVML does.
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.cuda_name() for gpu in real),
            "GPUBUS_GPUS": ",".join(map(str, lease.gpus)),
            "GPUBUS_JOB_ID": str(lease.job_id),
            "GPUBUS_HOST": self._facts.name,
            "GPUBUS_ATTEMPT": str(grant.attempt),
            BUS_VARIABLE: self._facts.bus,
            TOKEN_VARIABLE: self.token(lease),
        }
