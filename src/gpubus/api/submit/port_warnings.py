"""Warns of likely mistakes with `--port`."""

from gpubus.messages.specs import ANY_PORT, JobSpec
from gpubus.model.job_variables import PORT_PLACEHOLDER


def port_warnings(spec: JobSpec, job_count: int) -> list[str]:
    """Return the warnings for so many jobs, each with the ports of this spec."""
    warnings = []
    numbered = [each.port for each in spec.ports if each.port != ANY_PORT]
    if numbered and job_count > 1 and spec.max_parallel != 1:
        warnings.append(
            f"all these jobs want port {numbered[0]}, so of two on one host the second fails.\n"
            "For a free port each, give --port 0, and write {port} in the command."
        )
    if len(numbered) == len(spec.ports) and any(map(PORT_PLACEHOLDER.search, spec.argv)):
        warnings.append(
            "{port} in the command is left as typed, because the job's port is not 0.\n"
            f"For a free port that is {numbered[0]} on this machine, give --port {numbered[0]}:0."
        )
    return warnings
