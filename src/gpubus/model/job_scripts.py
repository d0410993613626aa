"""Small programs that travel in a job's environment, so that its host needs no gpubus for them."""

# Each of these variables holds the source of one program.
NOTICE = "GPUBUS_NOTICE"
CALL = "GPUBUS_CALL"
SHELL = "GPUBUS_SHELL"  # Only a client of release 0.3 sends this one.
NOTEBOOK = "GPUBUS_NOTEBOOK"

NOTIFY_VARIABLE = "GPUBUS_NOTIFY"  # The command that a notice runs, or its address.
ENDED_VARIABLE = "GPUBUS_ENDED"  # The job that a notice is about, in JSON.
FOLDER_VARIABLE = "GPUBUS_LEASE_FOLDER"
# Names in the lease's folder.
SOCKET = "line"
RESULT = "result"


def command_for(program: str, python: str) -> list[str]:
    """Return the command that runs the source in the variable `program`, and unsets that."""
    return [python, "-c", f"import os; exec(os.environ.pop({program!r}))"]
