"""The host's part in building an environment while its job holds no GPU.

A job whose environment is missing is handed back. The scheduler then grants a **build**: a lease
that is prepared just as the job's was, and that runs only the installer. The scheduler's
`builds/builds.py` has the whole story.
"""

from collections.abc import Mapping

from gpubus.messages.frames import LeaseGrant
from gpubus.messages.outcomes import Outcome
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch.environments import with_script_first


class NotBuilt(Exception):
    """The job's lease must be handed back, so that its environment can be built."""

    def __init__(self, environment: str) -> None:
        super().__init__(environment)
        self.outcome = Outcome(
            cause="returned",
            detail="its environment had to be built",
            lacks_environment=environment,
        )


def script_for(grant: LeaseGrant, scripts: Mapping[str, str]) -> str:
    """Return what the lease itself must build, or raise NotBuilt.

    `scripts` has the script that builds each thing, by that thing's name. It is empty for a thing
    that is ready.
    """
    script = "".join(scripts.values())
    if script and grant.builds_apart:
        raise NotBuilt("+".join(scripts))
    return script


def build_launch(launch: LaunchSpec, script: str) -> LaunchSpec:
    """Return the launch of a build, which runs the script and nothing else."""
    return with_script_first(launch._replace(argv=[]), script)
