"""The limits on frames and jobs, which the sender and the receiver both enforce."""

from gpubus.messages.jobs import JobSpec

MAX_FRAME_BYTES = 2 * 2**20
MAX_JOB_BYTES = 2**20  # Arguments, working directory and environment together.
MAX_ARGUMENT_BYTES = 2**17 - 1  # Linux's own limit on one argument.
MAX_ARGUMENTS = 50_000
MAX_NAME_CHARS = 200
MAX_GPUS = 1024
MAX_DURATION_S = 10 * 365 * 86400.0
MAX_RANGES = 1000  # Separate ranges of ids in one selection.


def fault_in(spec: JobSpec, env: bytes) -> str | None:
    """Why no cluster can take this job, or None."""
    if not spec.argv or not spec.argv[0]:
        return "the job has no command.\nGive one after --, as in: gpubus run -- python train.py"
    if len(spec.name) > MAX_NAME_CHARS:
        return f"the job's name has {len(spec.name)} characters; the limit is {MAX_NAME_CHARS}."
    if not 0 <= spec.gpus <= MAX_GPUS:
        return f"a job asks for 0 to {MAX_GPUS} GPUs, not {spec.gpus}."
    if spec.nodes < 1:
        return "a job needs at least one host."
    if spec.time_s is not None and spec.time_s <= 0:
        return "the time limit must be more than 0.\nLeave it out for no limit."
    durations = (spec.time_s, spec.grace_s, spec.budget_s, spec.estimate_s)
    if not all(0 <= (seconds or 0) <= MAX_DURATION_S for seconds in durations):
        return "a job's durations must be between 0 and 10 years."
    if not 0 <= spec.umask <= 0o777:
        return f"{spec.umask:o} is not a umask."
    return _fault_in_size(spec, env)


def _fault_in_size(spec: JobSpec, env: bytes) -> str | None:
    advice = "\nPut the long part in a file, and pass the file's name."
    if len(spec.argv) > MAX_ARGUMENTS:
        return f"the job has {len(spec.argv):,} arguments; the limit is {MAX_ARGUMENTS:,}.{advice}"
    for position, argument in enumerate(spec.argv):
        if b"\0" in argument:
            return f"argument {position} holds a NUL byte, which no program can be given."
        if len(argument) > MAX_ARGUMENT_BYTES:
            return f"argument {position} has {len(argument):,} bytes; the limit is 128 KiB.{advice}"
    if b"\0" in spec.cwd:
        return "the working directory's name holds a NUL byte."
    size = sum(map(len, spec.argv)) + len(spec.cwd) + len(env) + len(spec.machine or "")
    if size > MAX_JOB_BYTES:
        return f"the arguments and environment have {size:,} bytes; the limit is 1 MiB.{advice}"
    return None
