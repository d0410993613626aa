"""A scheduler's core on hosts of unequal GPUs, with commands whose true speeds the test sets."""

from math import inf

from gpubus.messages import frames, speeds
from gpubus.messages.hosts import Gpu, HeldLease
from gpubus.messages.outcomes import Metrics, Start
from gpubus.messages.specs import JobSpec
from support.bench import GIB, SUCCESS, SchedulerBench, from_user


def gpus_of_models(*models, size_gib=16):
    return tuple(
        Gpu(index=n, model=model, memory_bytes=size_gib * GIB) for n, model in enumerate(models)
    )


class SpeedsBench(SchedulerBench):
    """Its hosts never fall silent, so that a job may take hours with no beacon."""

    def __init__(self, path, gpu_speeds=(), **settings):
        super().__init__(path, **settings)
        self._config = self._config._replace(silent_after_s=inf, gpu_speeds=gpu_speeds)
        self.restart()

    def host(self, name, *models, size_gib=16, **fields):
        self.beacon(name, gpus_of_models(*models, size_gib=size_gib), **fields)

    def start(self, command="train", user="ann", **spec):
        """Submit a command line, and return the job's id."""
        spec = JobSpec(argv=tuple(command.encode().split()), **spec)
        request = frames.JobRequest(key=str(next(self._keys)), spec=spec)
        return self.answer(from_user(request, user)).job_id

    def model_of(self, job_id):
        (model,) = self.show(job_id).gpu_models
        return model

    def end_after(self, job_id, run_s):
        self.step(self.done_frame(job_id, SUCCESS._replace(run_s=run_s)), after_s=run_s)

    def run(self, command, seconds_on, **spec):
        """Run a command to its end, in the time that it takes on its model. Return the model."""
        job_id = self.start(command, **spec)
        model = self.model_of(job_id)
        self.end_after(job_id, seconds_on[model])
        return model

    def report(self, job_id, **metrics):
        """Send a beacon in which a running job reports its progress."""
        job = self.core.state.jobs[job_id]
        host = self.core.state.hosts[job.leases[0].host]
        leases = tuple(
            HeldLease(
                number=lease.number,
                job_id=holder_id,
                user=job.user,
                gpus=lease.gpus,
                start=Start(),
                metrics=Metrics(**metrics) if holder_id == job_id else None,
            )
            for holder_id, lease in host.leases.values()
        )
        self.beacon(host.name, leases=leases)

    def listing(self):
        return self.answer(from_user(speeds.ListSpeeds()))

    def speeds_of(self, command):
        (listed,) = [each for each in self.listing().commands if each.command == command]
        return {each.model: each for each in listed.speeds}
