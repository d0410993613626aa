"""Says in words what a backup holds."""

from gpubus.cluster.backup.make import Contents
from gpubus.model.units import counted


def describe_contents(contents: Contents) -> str:
    parts = [
        "the head's keys, settings and members",
        f"{counted(contents.jobs, 'job')} ({contents.unfinished_jobs:,} unfinished)",
    ]
    if contents.info.has_store:
        parts += [
            counted(contents.snapshots, "snapshot"),
            counted(contents.data_sets, "data set"),
            f"the Store's logs of {counted(contents.logs, 'job')}",
        ]
    return f"{', '.join(parts[:-1])}, and {parts[-1]}"
