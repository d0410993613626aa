"""Checks the jobs whose files a new job starts with: its inputs, and the job that it resumes."""

from gpubus.messages.frames import Refused
from gpubus.messages.jobs import FINAL_STATES, Job
from gpubus.messages.limits import MAX_FRAME_BYTES, MAX_JOB_BYTES
from gpubus.messages.specs import JobSpec
from gpubus.model.ranges import merged
from gpubus.services.scheduler.state.cluster import ClusterState
from gpubus.services.scheduler.state.job_folders import last_worked
from gpubus.services.scheduler.state.selection import lost_message
from gpubus.services.scheduler.state.sources import inputs_of, into_for

# A grant lists a source for each host of each input, and must fit in one frame with its job.
_SOURCE_BYTES = 250
_ROOM_FOR_SOURCES_BYTES = (MAX_FRAME_BYTES - MAX_JOB_BYTES) * 3 // 4


def with_earlier_jobs(spec: JobSpec, user: str, state: ClusterState) -> JobSpec | Refused:
    """Return the spec as it should be queued, or the reason why it cannot have those files."""
    if spec.inputs and (fault := _fault_in_inputs(spec, user, state)):
        return Refused(message=fault, blame="input")
    if spec.resumes is None:
        return spec
    earlier = _usable(spec.resumes, "resumed", user, state)
    if isinstance(earlier, str):
        return Refused(message=earlier, blame="input")
    if earlier.state not in FINAL_STATES:
        return Refused(
            message=f"job {earlier.id} has not ended, so it cannot be resumed.\n"
            "Wait for it, or cancel it.",
            blame="input",
        )
    if last_worked(earlier) is None and earlier.spec.resumes is not None:
        # That job never started, so its files are still those that it was to resume.
        return with_earlier_jobs(spec._replace(resumes=earlier.spec.resumes), user, state)
    return spec


def _fault_in_inputs(spec: JobSpec, user: str, state: ClusterState) -> str | None:
    """Return what is wrong with the inputs. `limits.fault_in` has capped their number."""
    size_bytes = 0
    for job_id, folder in inputs_of(spec):
        earlier = _usable(job_id, "an input", user, state)
        if isinstance(earlier, str):
            return earlier
        most_hosts = max(earlier.spec.nodes, earlier.spec.max_nodes)
        size_bytes += most_hosts * (_SOURCE_BYTES + len(into_for(spec, earlier, folder)))
    ranges = [each for inputs in spec.inputs for each in inputs.jobs]
    if merged([*spec.after, *ranges]) != merged(spec.after):
        return "a job must wait for its inputs to succeed.\nName them in --after too."
    if size_bytes > _ROOM_FOR_SOURCES_BYTES:
        return (
            "the list of this job's inputs is too long to send to a host.\n"
            "Give --inputs a shorter folder, or gather them in steps."
        )
    return None


def _usable(job_id: int, as_what: str, user: str, state: ClusterState) -> Job | str:
    """Return the job if the user may start from its files, and otherwise why they may not."""
    job = state.files.record(job_id)
    if job is None and state.rollback.was_skipped(job_id):
        return lost_message(state, job_id)
    if job is None and 0 < job_id <= state.last_job_id:
        return f"job {job_id} has been pruned, so it cannot be {as_what}.\nSubmit it afresh."
    if job is None:
        return f"there is no job {job_id}, so it cannot be {as_what}.\n`gpubus jobs` lists them."
    if job.user != user:
        return (
            f"job {job_id} belongs to {job.user}, so it cannot be {as_what}.\n"
            "They can share its files with `gpubus data push`."
        )
    if not job.spec.snapshot:
        return (
            f"job {job_id} runs in place, so it cannot be {as_what}: its files are in its own "
            "folder.\nRun this job there too, with --after, or give that job --snapshot."
        )
    return job
