"""The limits on frames and jobs, which the sender and the receiver both enforce."""

from gpubus.messages.specs import JobSpec, Parameters

MAX_FRAME_BYTES = 2 * 2**20
MAX_JOB_BYTES = 2**20  # Arguments, working directory and environment together.
MAX_ARGUMENT_BYTES = 2**17 - 1  # Linux's own limit on one argument.
MAX_ARGUMENTS = 50_000
MAX_NAME_CHARS = 200
MAX_GPUS = 1024
MAX_VLAN = 4094
SHORTEST_IDLE_LIMIT_S = 1.0  # A host samples its GPUs once a second.
MAX_DURATION_S = 10 * 365 * 86400.0
MAX_RANGES = 1000  # Separate ranges of ids in one selection.
MAX_RANKS = 256
MAX_ELASTIC_LEASES = 1000  # An elastic gang that has had this many in all grows no more.
MAX_NEEDS = 32
MAX_EXCLUDED_HOSTS = 256
MAX_SETUP_BYTES = 2**16
MAX_PATH_BYTES = 4096
MAX_SNAPSHOT_FILES = 100_000
MAX_PRIORITY = 1_000_000
MAX_RETRIES = 1000
MAX_EARLIER_LEASES = 5000  # For retries, and again for preemptions: a job's record lists them all.
MAX_SIBLINGS = 249  # The jobs that one request may carry besides its own.
MAX_SWEEP_JOBS = 1_000_000
MAX_INPUT_JOBS = 1000
MAX_MOUNTS = 32
MAX_PORTS = 32
HIGHEST_PORT = 65535
MAX_PATTERNS = 100  # For --outputs, and again for --checkpoint.
MAX_PARAMETERS = 32
MAX_KEY_CHARS = 64  # Of a parameter.
MAX_VALUE_CHARS = 1000


def fault_in(spec: JobSpec, env: bytes) -> str | None:
    """Return why no cluster can take this job, or None if it is within the limits."""
    if not 0 <= spec.gpus <= MAX_GPUS:
        return f"a job asks for 0 to {MAX_GPUS} GPUs, not {spec.gpus}."
    if spec.nodes < 1:
        return "a job needs at least one host."
    if spec.gang and (most := max(spec.nodes, spec.max_nodes)) > MAX_RANKS:
        return f"a gang has {MAX_RANKS} ranks at most, not {most:,}."
    if spec.max_nodes and (spec.gang != "ranks" or spec.max_nodes < spec.nodes):
        return "in --ranks MIN:MAX, MAX must be at least MIN."
    if spec.max_nodes and spec.failover:
        return "an elastic gang outlives a host without --failover.\nLeave that out."
    if spec.gang == "ranks" and spec.gpus > 1:
        return "--ranks gives each rank one GPU.\nFor several GPUs on each host, use --nodes."
    if spec.image and spec.requirements:
        return (
            "--requirements builds on the host, so it does not go with --image.\n"
            "Put the packages in the image, or use --setup 'pip install -r FILE'."
        )
    if len(spec.needs) > MAX_NEEDS:
        return f"a job may name {MAX_NEEDS} paths that it needs, not {len(spec.needs):,}."
    if len(spec.exclude) > MAX_EXCLUDED_HOSTS:
        return (
            f"a job may exclude {MAX_EXCLUDED_HOSTS} hosts at most, not {len(spec.exclude):,}.\n"
            "Choose among many hosts with --vlan, --gpu-model or --needs."
        )
    if spec.host in spec.exclude:
        return f"--host asks for {spec.host}, and --exclude rules it out.\nLeave one of them out."
    if spec.time_s is not None and spec.time_s <= 0:
        return "the time limit must be more than 0.\nLeave it out for no limit."
    if spec.idle_limit_s is not None and spec.idle_limit_s < SHORTEST_IDLE_LIMIT_S:
        return "--idle-limit must be 1s or more.\nLeave it out for no limit."
    durations = (spec.time_s, spec.grace_s, spec.budget_s, spec.estimate_s, spec.idle_limit_s)
    if not all(0 <= (seconds or 0) <= MAX_DURATION_S for seconds in durations):
        return "a job's durations must be between 0 and 10 years."
    if not 0 <= spec.umask <= 0o777:
        return f"{spec.umask:o} is not a umask."
    return (
        _fault_in_resources(spec)
        or _fault_in_queueing(spec)
        or _fault_in_paths(spec)
        or _fault_in_ports(spec)
        or _fault_in_stdin(spec)
        or fault_in_files(spec)
        or fault_in_parameters(spec.parameters)
        or fault_in_command(spec.argv, spec.name, bytes_besides_the_command(spec, env))
    )


def text_bytes(spec: JobSpec) -> int:
    """Return about how many bytes a spec has in the fields that its submitter can make large."""
    separators = len(spec.env_names) + len(spec.needs) + len(spec.include) + len(spec.env_files)
    ranges_bytes = 20 * len(spec.after + spec.after_any)
    for entry in spec.inputs:
        ranges_bytes += 20 * len(entry.jobs)
    return sum(map(len, filter(None, spec.texts()))) + separators + ranges_bytes


def _fault_in_resources(spec: JobSpec) -> str | None:
    if not spec.gpus and (spec.gpu_memory_bytes or spec.min_gpu_memory_bytes or spec.gpu_model):
        return "--gpu-memory, --min-gpu-memory and --gpu-model need a GPU, and --gpus is 0."
    if not spec.gpus and spec.idle_limit_s:
        return "--idle-limit watches a job's GPUs, and --gpus is 0.\nLimit this job with --time."
    if len(spec.gpu_model) > MAX_NAME_CHARS:
        return f"a GPU's model has {MAX_NAME_CHARS} characters at most."
    if not 0 <= spec.cpus <= 1_000_000:
        return f"a job reserves 0 to 1,000,000 CPUs, not {spec.cpus:g}."
    return None


def _fault_in_queueing(spec: JobSpec) -> str | None:
    if abs(spec.priority) > MAX_PRIORITY:
        return f"a priority is from -{MAX_PRIORITY:,} to {MAX_PRIORITY:,}, not {spec.priority:,}."
    if spec.retries and spec.retries > (most := min(MAX_RETRIES, MAX_EARLIER_LEASES // spec.nodes)):
        return f"this job may have {most:,} retries at most, not {spec.retries:,}."
    if len(spec.after) + len(spec.after_any) > MAX_RANGES:
        return f"a job may wait for {MAX_RANGES:,} separate ids or ranges at most."
    return None


def _fault_in_ports(spec: JobSpec) -> str | None:
    if len(spec.ports) > MAX_PORTS:
        return f"a job may have {MAX_PORTS} ports at most, not {len(spec.ports):,}."
    if any(max(each.port, each.local or 0) > HIGHEST_PORT for each in spec.ports):
        return f"a port is a number up to {HIGHEST_PORT}."
    return None


def _fault_in_stdin(spec: JobSpec) -> str | None:
    """Refuse `--stdin` for a job that may need its input a second time."""
    if not spec.stdin:
        return None
    advice_by_option = {
        "--retries": spec.retries and "Give --retries 0",
        "--preemptible": spec.preemptible and "Give --no-preemptible",
        "--failover": spec.failover and "Give --no-failover",
        "--ranks MIN:MAX": spec.max_nodes and "Give one number of ranks",
    }
    for option, advice in advice_by_option.items():
        if advice:
            return (
                f"--stdin can be read only once, and with {option} the job may start again.\n"
                f"{advice}, or save the input in a file that the job reads."
            )
    return None


def bytes_besides_the_command(spec: JobSpec, env: bytes) -> int:
    """Return the part of a job's size that all the jobs of its sweep have in common."""
    return text_bytes(spec) - sum(map(len, spec.argv)) + len(env)


def fault_in_command(argv: tuple[bytes, ...], name: str, other_bytes: int) -> str | None:
    """Return why no job can have this command and name, or None.

    A sweep's jobs differ in little else, so `fault_in` checks the first, and this checks the rest.
    """
    if not argv or not argv[0]:
        return "the job has no command.\nGive one after --, as in: gpubus run -- python train.py"
    if len(name) > MAX_NAME_CHARS:
        return f"the job's name has {len(name)} characters; the limit is {MAX_NAME_CHARS}."
    advice = "\nPut the long part in a file, and pass the file's name."
    if len(argv) > MAX_ARGUMENTS:
        return f"the job has {len(argv):,} arguments; the limit is {MAX_ARGUMENTS:,}.{advice}"
    for position, argument in enumerate(argv):
        if b"\0" in argument:
            return f"argument {position} holds a NUL byte, which no program can be given."
        if len(argument) > MAX_ARGUMENT_BYTES:
            return f"argument {position} has {len(argument):,} bytes; the limit is 128 KiB.{advice}"
    size = sum(map(len, argv)) + other_bytes
    if size > MAX_JOB_BYTES:
        return f"the arguments and environment have {size:,} bytes; the limit is 1 MiB.{advice}"
    return None


def _fault_in_paths(spec: JobSpec) -> str | None:
    shared = spec.shared.path if spec.shared else b""
    for path in (spec.cwd, shared, spec.requirements or b"", *spec.needs):
        if b"\0" in path or len(path) > MAX_PATH_BYTES:
            return f"one of the job's paths holds a NUL, or has over {MAX_PATH_BYTES:,} bytes."
    if spec.git and not (spec.git.commit.isalnum() and len(spec.git.commit) <= 64):
        return "the job's git commit is not a commit's id."
    return fault_in_setup(spec.setup) if spec.setup else None


def fault_in_setup(setup: bytes) -> str | None:
    """Return why no job can have this setup line, or None."""
    if b"\0" in setup or len(setup) > MAX_SETUP_BYTES:
        return "the setup line holds a NUL, or is over 64 KiB.\nPut it in a file, and source that."
    return None


def fault_in_parameters(parameters: Parameters) -> str | None:
    """Return why no job can have these keys and values of a grid, or None."""
    if len(parameters) > MAX_PARAMETERS:
        return f"a grid has {MAX_PARAMETERS} keys at most, not {len(parameters):,}."
    for key, value in parameters:
        if not 0 < len(key) <= MAX_KEY_CHARS or not key.isprintable():
            return f"a grid's key has 1 to {MAX_KEY_CHARS} printable characters."
        if len(value) > MAX_VALUE_CHARS or "\0" in value:
            return (
                f"a value of {key} holds a NUL, or has over {MAX_VALUE_CHARS:,} characters.\n"
                "Put it in a file, and give the file's name."
            )
    return None


def fault_in_files(spec: JobSpec) -> str | None:
    """Return what is wrong with a job's subfolder, patterns, data sets or inputs, or None."""
    if spec.checkpoint_every_s is not None:
        if not spec.checkpoint:
            return "--checkpoint-every needs --checkpoint.\nName the files: --checkpoint 'ckpt/*'"
        if not 0 < spec.checkpoint_every_s <= MAX_DURATION_S:
            return "--checkpoint-every must be more than 0, and 10 years at most."
    if spec.subfolder and (fault := _fault_in_place("the starting folder", spec.subfolder)):
        return fault
    for flag, patterns in (("--outputs", spec.outputs), ("--checkpoint", spec.checkpoint)):
        if len(patterns) > MAX_PATTERNS:
            return (
                f"{flag} takes {MAX_PATTERNS} patterns at most, not {len(patterns):,}.\n"
                "Name their folder, or use a * inside quotes."
            )
        for pattern in patterns:
            if not pattern:
                return f"{flag} has an empty pattern."
            if len(pattern) > MAX_PATH_BYTES:
                return f"{flag}: a pattern has {MAX_PATH_BYTES:,} characters at most."
            path = from_the_top(pattern.encode(), spec.subfolder)
            if path and (fault := _fault_in_place(flag, path)):
                return fault
    return _fault_in_mounts(spec) or _fault_in_inputs(spec)


def from_the_top(path: bytes, subfolder: bytes) -> bytes:
    """Return a path from `subfolder` as a plain one from the top. It may lead out of the top."""
    if path.startswith(b"/"):
        return path
    parts: list[bytes] = []
    for part in (*subfolder.split(b"/"), *path.split(b"/")):
        if part == b".." and parts and parts[-1] != b"..":
            parts.pop()
        elif part not in (b"", b"."):
            parts.append(part)
    return b"/".join(parts)


def _fault_in_mounts(spec: JobSpec) -> str | None:
    if len(spec.data) > MAX_MOUNTS:
        return f"a job may use {MAX_MOUNTS} data sets at most, not {len(spec.data):,}."
    for position, mount in enumerate(spec.data):
        name = mount.data.name
        if not 0 < len(name) <= MAX_NAME_CHARS or len(mount.data.owner) > MAX_NAME_CHARS:
            return f"a data set's name has 1 to {MAX_NAME_CHARS} characters."
        if _is_within(spec.subfolder, mount.path):
            return (
                f"--data {name} would take the place of the job's own folder.\n"
                f"Give it a folder inside that, as in --data {name}:data"
            )
        if fault := _fault_in_place("--data", mount.path):
            return fault
        for other in spec.data[:position]:
            if _is_within(mount.path, other.path) or _is_within(other.path, mount.path):
                return (
                    f"the data sets {other.data.name} and {name} overlap at "
                    f"{_shown(min(mount.path, other.path))}.\n"
                    "Give each a path of its own, with --data NAME:PATH."
                )
    return None


def _fault_in_inputs(spec: JobSpec) -> str | None:
    jobs = 0
    for entry in spec.inputs:
        if not entry.jobs or not all(0 < low <= high for low, high in entry.jobs):
            return "--inputs names no job."
        jobs += sum(high - low + 1 for low, high in entry.jobs)
        if jobs > MAX_INPUT_JOBS:
            return (
                f"--inputs takes {MAX_INPUT_JOBS:,} jobs at most.\n"
                "Gather them in steps, with a job for each part."
            )
        if entry.folder and (fault := _fault_in_place("--inputs", entry.folder)):
            return fault
        for mount in spec.data:
            if entry.folder and _is_within(entry.folder, mount.path):
                return (
                    f"--inputs would go into the data set {mount.data.name}, which is read-only.\n"
                    "Give them another folder."
                )
    return None


def _fault_in_place(what: str, path: bytes) -> str | None:
    """Return why a path from the top of a snapshot names no place inside it, or None."""
    if b"\0" in path or len(path) > MAX_PATH_BYTES:
        return f"{what}: a path holds a NUL, or has over {MAX_PATH_BYTES:,} bytes."
    if path.startswith(b"/"):
        return (
            f"{what}: {_shown(path)} is an absolute path, and the job has a folder of its own.\n"
            "Write the path from the folder that you submit in."
        )
    parts = path.split(b"/")
    if b".." in parts:
        return (
            f"{what}: {_shown(path)} leads out of the job's snapshot.\n"
            "Keep it inside, or send a folder further up with --root."
        )
    if b"" in parts or b"." in parts:
        return f"{what}: {_shown(path)} is not a plain path."
    return None


def _is_within(path: bytes, folder: bytes) -> bool:
    """Tell whether a path is the folder, or is inside it. Both are from a snapshot's top."""
    return not folder or path == folder or path.startswith(folder + b"/")


def _shown(path: bytes) -> str:
    return path[:200].decode(errors="backslashreplace")
