"""The table of job options.

Each row of `GROUPS` is a flag of `run`, `submit` and `shell`, a key of `.gpubus.toml`, a keyword of
the Python clients, a field of `show --json` and a line of docs/reference/job-options.md.

To add an option that only passes through to the host:

1. Add its row here, and its keyword to `JobOptions` below.
2. Add its field to `JobSpec`, in messages/specs.py. If it is text, list it in `JobSpec.texts` too.
3. Give the field a feature in messages/levels.py, so that a client refuses the option when the
   scheduler is too old to keep it. To keep the job off an older host too, see model/software.py.
4. Read the field on the host, where each grant has the whole spec.

Then run `python tests/api/test_option_table.py`, which redraws the reference page. The field is in
`show --json` and on a JobResult at once. For an editor to see it there, annotate it in results.py.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypedDict

from gpubus.api.submit import values
from gpubus.api.submit.env import File


class Option(NamedTuple):
    """One job option."""

    name: str  # The Python keyword. The flag has dashes, and `.gpubus.toml` takes either spelling.
    kind: values.Kind
    help: str
    metavar: str | None = None
    # The JobSpec field that takes the value. An option without one is read by name, in batch.py,
    # specs.py or file_options.py.
    field: str | None = None
    in_json: bool = True  # `show --json` has that field, under the same name.
    in_shell: bool = True  # `gpubus shell` has the flag.
    in_rerun: bool = True  # `gpubus rerun` takes the flag, in place of what the old job had.
    only_for_run: bool = False  # No other command has the flag.
    # Giving this option asks for a snapshot. A project's default for it does not.
    implies_snapshot: bool = False
    in_project: bool = True  # `.gpubus.toml` may give the option a default.
    adds_to_default: bool = False  # A given list is added to the default, and does not replace it.
    rival: str | None = None  # Giving this option drops the project's default for that one.
    needs_a_gpu: bool = False  # A job with no GPU drops the project's default for this option.
    instead_in_python: str | None = None  # If the option is no keyword: what to do there.
    # Most flags just take their last value. If a user who gives two may expect both to count, this
    # advice comes with a warning, or with an error.
    if_repeated: str | None = None
    repeat_is_error: bool = False
    # What happens to an {index} or a {KEY} in the value. An option that names something that must
    # exist refuses it, since the job would fail in a puzzling way.
    placeholder: Literal["replaced", "refused", "warned of"] | None = None

    @property
    def flag(self) -> str:
        return values.flag_of(self.name)


GROUPS: dict[str, list[Option]] = {
    "the job": [
        Option(
            "name",
            values.TEXT,
            "a name to list, wait for and cancel it by (default: its script's)",
            field="name",
            in_rerun=False,  # There, --name says which jobs are meant.
            placeholder="replaced",
        ),
        Option(
            "shell",
            values.SWITCH,
            "run the one argument with the shell",
            in_shell=False,
            in_rerun=False,
        ),
        Option(
            "warm",
            values.SWITCH,
            "fork a python command from a process with torch loaded",
            field="warm",
            in_json=False,
            in_shell=False,
        ),
        Option(
            "time",
            values.DURATION,
            "stop it after this long, such as 90s or 1h30m",
            metavar="T",
            field="time_s",
        ),
        Option(
            "idle_limit",
            values.DURATION,
            "stop it once its GPUs have been idle this long",
            metavar="T",
            field="idle_limit_s",
            needs_a_gpu=True,
        ),
        Option(
            "grace",
            values.DURATION,
            "from SIGTERM to SIGKILL (default 10s)",
            metavar="T",
            field="grace_s",
            in_json=False,
        ),
        Option(
            "estimate",
            values.DURATION,
            "its likely run time, a hint for the queue",
            metavar="T",
            field="estimate_s",
            in_json=False,
        ),
        Option(
            "notify",
            values.NOTIFY_TARGET,
            "a command to run, or a webhook to post to, when it ends",
            metavar="TARGET",
            field="notify",
            in_json=False,
            if_repeated="For two targets, give one command that tells both.",
        ),
    ],
    "many jobs: a sweep": [
        Option(
            "array",
            values.TEXT,
            "a job for each index, with {index} replaced in COMMAND",
            metavar="1-100",
            in_rerun=False,
            in_shell=False,
            in_project=False,
            instead_in_python="Give it to `submit`, with one command.",
            if_repeated="Join them with a comma, as in 1-3,7-9. For a grid, use --grid.",
            repeat_is_error=True,
        ),
        Option(
            "grid",
            values.GRID,
            "a job for each combination, with {KEY} replaced in COMMAND; repeatable",
            metavar="KEY=A,B",
            in_shell=False,
            in_rerun=False,
            in_project=False,
            instead_in_python="Give it to `submit`, as a dict, with one command.",
        ),
        Option(
            "each_line",
            values.TEXT,
            "a job for each shell command in FILE; - is stdin",
            metavar="FILE",
            in_rerun=False,
            in_shell=False,
            in_project=False,
            instead_in_python="Give the lines to `submit_many`, with shell=True.",
            if_repeated="Join the files: cat A B | gpubus submit --each-line -",
            repeat_is_error=True,
        ),
        Option(
            "max_parallel",
            values.COUNT,
            "run only this many of them at once",
            metavar="N",
            field="max_parallel",
            in_shell=False,
        ),
    ],
    "when it runs": [
        Option(
            "priority",
            values.PRIORITY,
            "higher goes first (default 0)",
            metavar="N",
            field="priority",
        ),
        Option(
            "after",
            values.JOBS,
            "once these have succeeded; repeatable",
            metavar="ID",
            field="after",
            in_project=False,
            placeholder="refused",
        ),
        Option(
            "after_any",
            values.JOBS,
            "once these have ended; repeatable",
            metavar="ID",
            field="after_any",
            in_project=False,
            placeholder="refused",
        ),
        Option(
            "retries",
            values.COUNT_FROM_0,
            "run it again after a failure, up to N times",
            metavar="N",
            field="retries",
            in_shell=False,
        ),
        Option(
            "preemptible",
            values.SWITCH,
            "it may be stopped to make room, and run again",
            field="preemptible",
            in_shell=False,
        ),
        Option(
            "failover",
            values.SWITCH,
            "start it again elsewhere if its host goes silent",
            field="failover",
            in_shell=False,
        ),
    ],
    "where it runs": [
        Option(
            "gpus",
            values.GPU_COUNT,
            "whole GPUs on one host (default 1)",
            metavar="N",
            field="gpus",
        ),
        Option(
            "gpu_memory",
            values.GPU_SHARE,
            "share a GPU, reserving this much of it, such as 10G",
            metavar="SIZE",
            field="gpu_memory_bytes",
            needs_a_gpu=True,
        ),
        Option(
            "cpus",
            values.CPUS,
            "cores to reserve on its host, such as 4 or 0.5",
            metavar="N",
            field="cpus",
        ),
        Option(
            "memory",
            values.SIZE,
            "memory to reserve on its host",
            metavar="SIZE",
            field="memory_bytes",
        ),
        Option(
            "min_gpu_memory",
            values.SIZE,
            "only on a GPU with at least this much",
            metavar="SIZE",
            field="min_gpu_memory_bytes",
            needs_a_gpu=True,
        ),
        Option(
            "gpu_model",
            values.GPU_MODEL,
            "only on a GPU whose name has this in it",
            metavar="TEXT",
            field="gpu_model",
            needs_a_gpu=True,
            if_repeated="To allow several models, use --min-gpu-memory.",
            placeholder="warned of",
        ),
        Option(
            "nodes",
            values.COUNT,
            "a gang: once on each of N hosts, with --gpus each",
            metavar="N",
            in_shell=False,
            rival="ranks",
        ),
        Option(
            "ranks",
            values.RANKS,
            "a gang: once for each of N GPUs, wherever they are; MIN:MAX makes it elastic",
            metavar="N",
            in_shell=False,
            rival="nodes",
        ),
        Option(
            "host",
            values.HOST_NAME,
            "only on this host",
            metavar="NAME",
            field="host",
            in_json=False,
            if_repeated="To allow several hosts, use --vlan, --gpu-model or --needs.",
            placeholder="refused",
        ),
        Option(
            "exclude",
            values.HOST_NAMES,
            "never on these hosts; repeatable, or with commas",
            metavar="HOST",
            field="exclude",
            adds_to_default=True,
            placeholder="refused",
        ),
        Option(
            "vlan",
            values.COUNT,
            "only on this VLAN",
            metavar="ID",
            field="vlan",
            in_json=False,
            if_repeated="To allow every VLAN, leave it out.",
        ),
        Option(
            "needs",
            values.PATHS,
            "only where this path exists; repeatable",
            metavar="PATH",
            field="needs",
            adds_to_default=True,
            placeholder="warned of",
        ),
        Option(
            "wait_for_host",
            values.SWITCH,
            "queue it although no known host could run it",
            field="wait_for_host",
            in_json=False,
        ),
    ],
    "its files and environment": [
        Option(
            "in_place",
            values.FLAG,
            "in this folder, on hosts that see it",
            rival="snapshot",
            in_rerun=False,
        ),
        Option(
            "snapshot",
            values.FLAG,
            "in a copy of this folder, on any host",
            rival="in_place",
            in_rerun=False,
        ),
        Option(
            "root",
            values.ROOT,
            "take a snapshot of this folder above, or with `git` of the repository",
            metavar="DIR",
            in_rerun=False,
            implies_snapshot=True,
            placeholder="refused",
        ),
        Option(
            "include",
            values.PATTERNS,
            "take a snapshot, with these ignored files too",
            metavar="GLOB",
            implies_snapshot=True,
            adds_to_default=True,
            placeholder="refused",
        ),
        Option(
            "requirements",
            values.REQUIREMENTS_FILE,
            "run with this file's packages: pip's, uv's, conda's or pixi's",
            metavar="FILE",
            field="requirements",
            rival="image",
            if_repeated="To install both, give a file with a `-r FILE` line for each.",
            placeholder="refused",
        ),
        Option(
            "image",
            values.IMAGE,
            "run in this container image, with Apptainer or Podman",
            metavar="REF",
            field="image",
            rival="requirements",
            placeholder="refused",
        ),
        Option(
            "setup",
            values.SHELL_LINE,
            "a line to run first, such as 'conda activate x'",
            metavar="SHELL",
            field="setup",
            if_repeated="To run both, join them: --setup 'A && B'",
            placeholder="replaced",
        ),
        Option("env", values.VARIABLES, "set a variable; repeatable", metavar="K[=V]"),
        Option(
            "env_file",
            values.ENV_FILES,
            "a file of K=V lines; repeatable",
            metavar="FILE",
            placeholder="refused",
        ),
    ],
    "its data and results": [
        Option(
            "inputs",
            values.INPUTS,
            "once these have succeeded, with their outputs (each in DIR/ID/); repeatable",
            metavar="IDS[:DIR]",
            in_project=False,
            placeholder="refused",
        ),
        Option(
            "data",
            values.DATA_SETS,
            "a data set, read-only, at PATH (default: NAME); repeatable",
            metavar="NAME[:PATH]",
            implies_snapshot=True,
            placeholder="replaced",
        ),
        Option(
            "outputs",
            values.JOB_PATTERNS,
            "only these files are its outputs; repeatable",
            metavar="GLOB",
            implies_snapshot=True,
            placeholder="replaced",
        ),
        Option(
            "checkpoint",
            values.JOB_PATTERNS,
            "keep a copy of these files off its host as it runs; repeatable",
            metavar="GLOB",
            implies_snapshot=True,
            placeholder="replaced",
        ),
        Option(
            "checkpoint_every",
            values.DURATION,
            "how often that copy is made",
            metavar="T",
            implies_snapshot=True,
        ),
        Option(
            "fetch",
            values.SWITCH,
            "bring its outputs here when it ends (default: yes)",
            in_shell=False,
            in_rerun=False,
            only_for_run=True,
            instead_in_python="Nothing is fetched unless you call the job's `fetch`.",
        ),
    ],
    "its ports and input": [
        Option(
            "port",
            values.PORTS,
            "a port that it listens on, which `run` and `forward` open here; "
            "with PORT 0, a free one replaces {port} in COMMAND; repeatable",
            metavar="[LOCAL:]PORT",
            field="ports",
            in_shell=False,
        ),
        Option(
            "stdin",
            values.FLAG,
            "pass this command's standard input to it",
            field="stdin",
            in_shell=False,
            in_rerun=False,
            in_project=False,
            only_for_run=True,
            instead_in_python="Save the input in a file, and have the job read that.",
        ),
    ],
}
OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
KEYWORDS = [option.name for option in OPTIONS.values() if not option.instead_in_python]
ONLY_RUN_HAS_STDIN = (
    "only `gpubus run` takes --stdin, since it stays to send the input.\n"
    "Use that, or save the input in a file: --shell -- 'COMMAND < FILE'"
)


class HasId(Protocol):
    id: int


Awaited = HasId | int | str | Iterable[HasId | int | str]


class JobOptions(TypedDict, total=False):
    """The options as Python keywords, for editors and mypy. A test holds this equal to KEYWORDS."""

    name: str | None
    shell: bool
    warm: bool
    time: float | str | None
    idle_limit: float | str | None
    grace: float | str | None
    estimate: float | str | None
    notify: str | None
    max_parallel: int | None
    priority: int | None
    after: Awaited | None
    after_any: Awaited | None
    retries: int | None
    preemptible: bool
    failover: bool
    gpus: int
    gpu_memory: int | str | None
    cpus: float | None
    memory: int | str | None
    min_gpu_memory: int | str | None
    gpu_model: str | None
    nodes: int | None
    ranks: int | str | None
    host: str | None
    exclude: str | Sequence[str] | None
    vlan: int | None
    needs: File | Sequence[File] | None
    wait_for_host: bool
    in_place: bool
    snapshot: bool
    root: File | None
    include: str | Sequence[str] | None
    requirements: File | None
    image: File | None
    setup: str | None
    env: Mapping[str, str] | None
    env_file: File | Sequence[File] | None
    inputs: Awaited | Mapping[str, Awaited] | None
    data: str | Sequence[str] | None
    outputs: str | Sequence[str] | None
    checkpoint: str | Sequence[str] | None
    checkpoint_every: float | str | None
    port: int | str | Sequence[int | str] | None
