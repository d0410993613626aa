"""What a job asks for. A field that is added later must have a default.

api/submit/options.py has the options that set these fields, and the steps for adding one.
"""

from typing import Literal

from gpubus.messages.records import Finite, Natural, Record, Signed

Ranges = tuple[tuple[Natural, Natural], ...]  # Of job ids, inclusive.
Parameters = tuple[tuple[str, str], ...]  # The keys of a `--grid`, each with this job's value.
# The tool whose own files `--requirements` names, as uv's are `pyproject.toml` and `uv.lock`.
RequirementsKind = Literal["uv", "conda", "pixi"]
ANY_PORT = 0  # As a job's port: the free one that its host picks. As a local port: any free one.


class SharedPath(Record, frozen=True, kw_only=True):
    """A folder that several machines mount. Machines that find the same proof there share it."""

    path: bytes
    proof: str


class DataSet(Record, frozen=True, kw_only=True):
    """One version of a data set in the Store."""

    owner: str
    name: str
    version: Natural  # Counts the pushes of that name, from 1.
    root: bytes
    files: Natural
    size_bytes: Natural


class Mount(Record, frozen=True, kw_only=True):
    """A data set that appears, read-only, in a job's folder."""

    data: DataSet
    path: bytes  # From the top of the snapshot.


class Inputs(Record, frozen=True, kw_only=True):
    """Jobs whose outputs a job starts with. They are in its `after` too."""

    jobs: Ranges
    # Each job's outputs go in `folder/ID/`, from the top of the snapshot. With None, they go where
    # that job wrote them. The top itself is b"".
    folder: bytes | None = None


class Git(Record, frozen=True, kw_only=True):
    """The state of the repository that a job was submitted from."""

    commit: str
    dirty: bool


class PortMapping(Record, frozen=True, kw_only=True):
    """A TCP port of a job, and the port of its owner's machine that leads to it."""

    port: Natural
    local: Natural | None = None  # None is the same number if that is free, and else any other.


class JobSpec(Record, frozen=True, kw_only=True):
    """What to run, and what it needs. The environment is private, so it travels separately."""

    argv: tuple[bytes, ...]
    cwd: bytes = b"/"
    name: str = ""
    gpus: Natural = 1  # For each of the job's ranks.
    machine: str | None = None  # For a job that runs in place, the machine that has `cwd`.
    umask: Natural = 0o022
    time_s: Finite | None = None  # The time limit.
    grace_s: Finite = 10.0  # From SIGTERM to SIGKILL.
    warm: bool = False
    wait_for_host: bool = False
    budget_s: Finite | None = None  # Makes it a synthetic job, with this time budget.
    nodes: Natural = 1  # How many ranks the job has. Each gets a lease.
    estimate_s: Finite | None = None
    origin: str | None = None  # The machine that the job was submitted from.
    shared: SharedPath | None = None  # The job may also run in place wherever this is mounted.
    snapshot: bytes | None = None  # The digest of the snapshot that the job runs in.
    env_names: tuple[bytes, ...] = ()  # The variables that go with the job to any machine.
    requirements: bytes | None = None  # A file's path from the folder where the job starts.
    setup: bytes | None = None  # A shell line that runs before the command.
    needs: tuple[bytes, ...] = ()  # Paths that must exist on the host.
    host: str | None = None
    vlan: Natural | None = None
    gang: Literal["nodes", "ranks"] | None = None  # With "ranks", several ranks may share a host.
    failover: bool = False
    gpu_memory_bytes: Natural = 0  # The job's share of each of its GPUs. With 0, they are whole.
    cpus: Finite = 0.0  # Reserved for each rank.
    memory_bytes: Natural = 0  # Reserved for each rank.
    min_gpu_memory_bytes: Natural = 0
    gpu_model: str = ""  # A part of the GPU's name, in any letter case.
    priority: Signed = 0
    preemptible: bool = False
    retries: Natural = 0
    after: Ranges = ()  # The jobs that must succeed first.
    after_any: Ranges = ()  # The jobs that must end first, in any way.
    array_index: Natural | None = None
    max_parallel: Natural = 0  # How many of its sweep's jobs may run at once. 0 is no limit.
    max_nodes: Natural = 0  # Makes it an elastic gang, of `nodes` to this many ranks.
    notify: bool = False  # When the job ends, another job is made to tell of that.
    subfolder: bytes = b""  # Where in its snapshot the job starts. `cwd` is the snapshot's top.
    inputs: tuple[Inputs, ...] = ()
    resumes: Natural | None = None  # The ended job with whose files it starts.
    data: tuple[Mount, ...] = ()
    outputs: tuple[str, ...] = ()  # Patterns, from `subfolder`. With none, all that it writes.
    checkpoint: tuple[str, ...] = ()  # Patterns, from `subfolder`.
    checkpoint_every_s: Finite | None = None
    parameters: Parameters = ()
    git: Git | None = None
    exclude: tuple[str, ...] = ()  # The hosts that it must not run on, sorted.
    requirements_kind: RequirementsKind | None = None  # None for a file in pip's format.
    image: str = ""  # The container image that the job runs in.
    ports: tuple[PortMapping, ...] = ()  # Its host reserves these, and `forward` opens them.
    stdin: bool = False  # The job reads the standard input of the `gpubus run` that made it.
    idle_limit_s: Finite | None = None  # The job is stopped once its GPUs have been idle so long.
    interactive: Literal["shell", "notebook"] | None = None  # A person works in the job.
    # Only clients read these two, so that `rerun --current` can take the same files again.
    include: tuple[str, ...] = ()
    env_files: tuple[bytes, ...] = ()  # Those inside the snapshot's folder, which it left out.
    reads_build_logs: bool = False  # Its client does. One of release 0.3 reads only attempts' logs.

    def starting_folder(self) -> bytes:
        """Return the folder that the job was submitted in, on its submitter's machine."""
        return self.cwd.rstrip(b"/") + b"/" + self.subfolder if self.subfolder else self.cwd

    def total_gpus(self) -> int:
        return self.gpus * self.nodes

    def may_wait_for_a_build(self) -> bool:
        """Tell whether the job has packages or an image that a host may fetch while it waits."""
        return bool(self.image or (self.requirements and self.reads_build_logs))

    def keeps_environment_on(self, machine: str) -> bool:
        """Tell whether the job gets its submitter's whole environment on this machine."""
        return self.snapshot is None or machine == self.origin

    def texts(self) -> list[str | bytes | None]:
        """Return each text that counts toward the limit on a job's size.

        Every text field belongs here, except the name, which has a limit of its own.
        """
        texts = [self.cwd, self.machine, self.origin, self.snapshot, self.requirements, self.setup]
        texts += [
            self.host,
            self.gpu_model,
            self.image,
            *self.argv,
            *self.env_names,
            *self.needs,
            *self.exclude,
        ]
        if self.shared:
            texts += [self.shared.path, self.shared.proof]
        texts += [self.subfolder, *self.outputs, *self.checkpoint, *self.include, *self.env_files]
        for entry in self.inputs:
            texts.append(entry.folder)
        for mount in self.data:
            texts += [mount.path, mount.data.owner, mount.data.name, mount.data.root]
        for key_and_value in self.parameters:
            texts += key_and_value
        if self.git:
            texts.append(self.git.commit)
        return texts


def pack_env(env: dict[bytes, bytes]) -> bytes:
    """Return an environment as one opaque value, which is cheap to carry, compare and share."""
    return b"\0".join([b"=".join(item) for item in env.items()])


def unpack_env(packed: bytes) -> dict[bytes, bytes]:
    entries = (entry.partition(b"=") for entry in packed.split(b"\0"))
    return {key: value for key, _, value in entries if key}
