"""The bench for files, on hosts whose GPUs are of models with speeds that the admin has set."""

from gpubus.home.settings import GpuSettings
from gpubus.messages import asking, frames
from gpubus.messages.hosts import PathSeen
from gpubus.messages.outcomes import Metrics, Outputs
from gpubus.services.scheduler.moves.candidates import RATING_LASTS_S
from support.bench import STOPPED, SUCCESS, from_host
from support.files_bench import FilesBench
from support.speeds_bench import gpus_of_models

SPEEDS = {"slow": 1.0, "alike": 1.2, "middling": 2.0, "fast": 4.0}
SAVED = STOPPED._replace(outputs=Outputs(files=1, size_bytes=100))
DAY_S = 86400.0
IN_PLACE = {"snapshot": None}


class MovesBench(FilesBench):
    """`shares` has the paths that each host sees. Jobs are snapshots, unless they say otherwise."""

    def __init__(self, path, **settings):
        gpu = tuple(GpuSettings(model=model, speed=speed) for model, speed in SPEEDS.items())
        self.shares = {}
        self.notes = []
        super().__init__(path, **{"placement": "first-fit", "gpu": gpu} | settings)

    def host(self, name, *models, size_gib=16, **fields):
        """Add a host, and let the running jobs be rated against its models."""
        self.now_s += RATING_LASTS_S
        return self.add_host(name, gpus_of_models(*models, size_gib=size_gib), **fields)

    def step(self, *events, after_s=0.0):
        effects = super().step(*events, after_s=after_s)
        self.notes += effects.notes
        return effects

    def start(self, left_s=DAY_S, **spec):
        """Start a preemptible job which reports that it has so long to go. Return its id."""
        job_id = self.submit(**{"preemptible": True} | spec)
        self.run(0.01)
        if left_s is not None:
            self.report(job_id, left_s=left_s, first_step_s=1.0)
        return job_id

    def report(self, job_id, **metrics):
        self.change_lease(job_id, metrics=Metrics(**metrics))

    def change_lease(self, job_id, **fields):
        """Change what the beacons say of the job's first lease, and send one."""
        lease = self.job(job_id).leases[0]
        held = self.hosts[lease.host].held
        held[lease.number] = held[lease.number]._replace(**fields)
        self.run(0.01)

    def is_told_to_move(self, job_id):
        return self.job(job_id).preemption_cause == "move"

    def obey(self, job_id, outcome=SAVED):
        """End the attempt of a job that has been told to move, and let its folder be copied."""
        assert self.is_told_to_move(job_id)
        self.end(job_id, outcome)
        self.run(3)

    def finish(self, job_id):
        self.end(job_id, SUCCESS)
        self.run(0.01)

    def drain(self, name):
        self.as_admin(asking.DrainHost(name=name, draining=True))

    def bookings(self):
        """Return the names of the hosts on which anything is booked."""
        return [name for name, host in self.core.state.hosts.items() if host.bookings]

    def _answers_to(self, send):
        if not isinstance(send.body, frames.CheckPaths):
            return super()._answers_to(send)
        proofs = self.shares.get(send.dst, {})
        paths = tuple(PathSeen(path=path, proof=proofs.get(path)) for path in send.body.paths)
        return [from_host(send.dst, frames.PathsSeen(paths=paths))]
