"""A job's shape: the part of it that decides where it fits.

Jobs of one shape are interchangeable, so the scheduler asks "where does this fit?" once for each
shape, and not once for each job.
"""

from typing import Any, NamedTuple

from gpubus.messages.jobs import Job
from gpubus.messages.specs import JobSpec, SharedPath
from gpubus.model.gpu_sizes import only_models
from gpubus.model.software import Need, needs_of, paths_needed_by
from gpubus.services.scheduler.capacity.files_key import files_key, moves_files


class Constraints(NamedTuple):
    """The conditions that a host must meet to run a job, however much it has free."""

    machine: str | None = None  # The machine that has the folder of a job that runs in place.
    shared: SharedPath | None = None  # How another machine can prove that it has that folder too.
    needs: tuple[bytes, ...] = ()
    host: str | None = None
    vlan: int | None = None
    exclude: tuple[str, ...] = ()
    resumes_on: tuple[str, ...] = ()  # For each rank, the host that has its working directory.
    away: str | None = None  # The job's owner, while their runner on some host is not running.
    moves_files: bool = False  # The host's gpubus must know `levels.MOVING_FILES`.
    software: tuple[Need, ...] = ()
    unconfined: str | None = None  # The job's owner, if the host must not confine the job.
    files: bytes | None = None  # The key of the files that the host must have at hand.
    environment: bytes = b""  # The key by which `builds/` keeps the job from some hosts.
    # The job has constraints only while its user is away. This keeps it out of the lanes of jobs
    # whose constraints are merely empty, from which it must part again when the user is back.
    is_only_for_away: bool = False

    def paths(self) -> tuple[bytes, ...]:
        """Return the paths that the hosts must be asked about."""
        return (*self.needs, self.shared.path) if self.shared else self.needs


class Spot(NamedTuple):
    """A host, or one of its GPUs."""

    host: str
    gpu: int | None = None


class Resources(NamedTuple):
    """What each rank asks for besides a number of GPUs. Zero and empty ask for nothing."""

    gpu_memory_bytes: int = 0  # If set, the rank takes a share of each GPU and not all of it.
    cpus: float = 0.0
    memory_bytes: int = 0
    min_gpu_memory_bytes: int = 0
    gpu_model: str = ""

    def contends_with(self, other: "Resources") -> bool:
        """Whether both reserve a host's cores, or both reserve its memory."""
        return bool((self.cpus and other.cpus) or (self.memory_bytes and other.memory_bytes))


# Every shape that asks for nothing but GPUs has this very object, so `is PLAIN` is a quick test.
PLAIN = Resources()


class Shape(NamedTuple):
    """What a job asks for: `nodes` ranks, each with `gpus` GPUs and `resources`."""

    gpus: int
    nodes: int = 1
    gang: str | None = None
    constraints: Constraints | None = None  # None if any host can run the job, as in a trace.
    resources: Resources = PLAIN
    own_vlan: int | None = None
    is_elastic: bool = False
    # Where the job must not go for now. A shape in the queue has none; see health/steering.py.
    barred: frozenset[Spot] = frozenset()
    # If set, only GPUs of these models count. A shape in the queue has none; see model_choice.py.
    models: frozenset[str] = frozenset()

    @classmethod
    def asked_by(cls, spec: JobSpec, own_vlan: int | None = None) -> "Shape":
        """Return the shape of a new job with this spec."""
        constraints = None
        is_placed = spec.machine or spec.needs or spec.host or spec.vlan or spec.exclude
        if is_placed or spec.snapshot or spec.requirements:
            constraints = Constraints(
                machine=spec.machine,
                shared=spec.shared,
                needs=paths_needed_by(spec),
                host=spec.host,
                vlan=spec.vlan,
                exclude=spec.exclude,
                moves_files=moves_files(spec),
                software=needs_of(spec),
            )
        resources = PLAIN
        asks_of_gpus = spec.gpu_memory_bytes or spec.min_gpu_memory_bytes or spec.gpu_model
        if asks_of_gpus or spec.cpus or spec.memory_bytes:
            resources = Resources(
                gpu_memory_bytes=spec.gpu_memory_bytes,
                cpus=spec.cpus,
                memory_bytes=spec.memory_bytes,
                min_gpu_memory_bytes=spec.min_gpu_memory_bytes,
                gpu_model=spec.gpu_model,
            )
        return cls(
            gpus=spec.gpus,
            nodes=spec.nodes,
            gang=spec.gang,
            constraints=constraints,
            resources=resources,
            own_vlan=own_vlan,
            is_elastic=spec.max_nodes > 0,
        )

    @classmethod
    def of(cls, job: Job, *, is_away: bool) -> "Shape":
        """Return the shape of a job's next attempt. `is_away` is as in `Constraints.away`."""
        shape = cls.asked_by(job.spec, job.own_vlan)
        if job.moves and (move := job.move_into(job.attempts)) and move.has_crashed:
            old_models = (move.from_model, *move.other_old_models)
            if all(old_models):  # A model with no name cannot be asked for.
                resources = shape.resources._replace(gpu_model=only_models(old_models))
                shape = shape._replace(resources=resources)
        if job.spec.image:
            shape = shape.constrained(unconfined=job.user)
        if is_away:
            shape = shape.constrained(away=job.user)
        if job.environment_key:
            shape = shape.constrained(environment=job.environment_key)
        if job.ancestors and job.spec.snapshot:  # An older host would not answer its parent.
            shape = shape.constrained(moves_files=True)
        if job.resumed and job.is_tied():
            return shape.constrained(resumes_on=job.earlier_hosts())
        if (job.copies and job.can_move()) or (shape.constraints and shape.constraints.moves_files):
            return shape.constrained(moves_files=True, files=files_key(job))
        return shape

    def constrained(self, **changes: Any) -> "Shape":
        """Return the shape with these fields of its constraints changed, if it has constraints."""
        if self.constraints is None:
            return self
        return self._replace(constraints=self.constraints._replace(**changes))

    def with_files_anywhere(self) -> "Shape":
        """Return the shape that the job would have if any host had its files and environment."""
        return self.constrained(resumes_on=(), files=None, moves_files=True, environment=b"")

    def anywhere(self) -> "Shape":
        """Return the shape that the job would have if it sent a snapshot of its folder."""
        return self.constrained(machine=None, shared=None)

    def one_more_rank(self) -> "Shape":
        """Return the shape of a rank that joins a running elastic gang.

        The rank gets the model from the others, and so needs no earlier attempt's folder.
        """
        return self._replace(nodes=1).constrained(resumes_on=())

    def total_gpus(self) -> int:
        return self.gpus * self.nodes

    def gpus_charged(self, gpu_bytes: int) -> float:
        """Return what a job of shares counts against its user's limit, on GPUs of that size."""
        return self.total_gpus() * self.resources.gpu_memory_bytes / gpu_bytes

    def most_ranks_on(self, host_name: str) -> int:
        """Return the most ranks that the host may take.

        A tied gang gets as many there as it had, so that each rank goes back to its own folder.
        """
        if self.gang != "ranks":
            return 1
        if self.constraints and len(self.constraints.resumes_on) == self.nodes:
            return self.constraints.resumes_on.count(host_name)
        return self.nodes
