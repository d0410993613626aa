"""Turns the launch of a job into that of a confined job.

Where one account runs the jobs of several users, Unix cannot tell those jobs from each other, or
from gpubus itself. So each job is given a list of the paths that it may reach, and the keeper has
Landlock hold it to that list. The job's `--setup` and `--requirements` are run by its own first
process, and so are confined with it.

The list has what `allow_list.py` finds, and these folders of the workshop's:

    jobs/USER/JOB.LEASE/job/       written   the job's part of its lease's folder
    work/USER/JOB.ATTEMPT/files/   written   a snapshot job's files
    homes/USER/, tmp/USER/         written   its HOME and its TMPDIR
    envs/USER/                     written   if it has `--requirements`
    data/OWNER/ROOT/files/         read      each data set that it has mounted
    spare/, hooks/                 read      small programs of the host's

The workshop is not confined, so whatever it reads in a folder that a job writes, it reads without
following a link.
"""

import asyncio
import os

from gpubus.home.paths import make_private
from gpubus.messages.frames import LeaseGrant
from gpubus.services.host.keeper.landlock import Rules
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.facts import ConfinementPolicy
from gpubus.services.host.workshop.files.data.versions import Version
from gpubus.services.host.workshop.files.layout import Layout, jobs_part_of
from gpubus.services.host.workshop.launch.confinement import private_folders
from gpubus.services.host.workshop.launch.confinement.allow_list import AllowList, Choices
from gpubus.services.host.workshop.launch.confinement.barriers import is_within_any, real_paths

_READ_ONLY_FOLDER = (
    "it is confined, and cannot make files in its folder; with --snapshot, or in a shared path, "
    "it could"
)


class Confiner:
    """Confines the jobs of one workshop."""

    def __init__(self, layout: Layout, policy: ConfinementPolicy) -> None:
        self._layout = layout
        self._policy = policy
        self._allow_list: AllowList | None = None  # It is made for the first confined job.

    async def confine(
        self, lease: LeaseRecord, grant: LeaseGrant, launch: LaunchSpec
    ) -> tuple[LaunchSpec, str | None]:
        """Return the confined launch, and a warning for its owner if its folder is read-only."""
        # A thread does the looking, since the folders may be on a slow network file system.
        return await asyncio.to_thread(self._confine, lease, grant, launch)

    def _confine(
        self, lease: LeaseRecord, grant: LeaseGrant, launch: LaunchSpec
    ) -> tuple[LaunchSpec, str | None]:
        spec = grant.spec
        home, tmpdir = self._layout.home(lease.user), self._layout.tmpdir(lease.user)
        env = private_folders.with_private_folders(launch.env, home, tmpdir, spec.env_names)
        launch = launch._replace(env=env)
        if not self._policy.landlock_version:
            return launch, None
        if spec.warm and {b"HOME", b"TMPDIR"}.intersection(spec.env_names):
            launch = launch._replace(why_cold="it is confined, and sets HOME or TMPDIR")
        paths = self._paths_for(grant, launch)
        paths["read"] += self._folders_to_read(lease)
        paths["write"] += self._folders_to_write(lease, grant)
        cwd = os.path.realpath(os.fsdecode(launch.cwd))
        is_read_only = cwd != "/" and not is_within_any(cwd, paths["write"])
        rules = Rules(version=self._policy.landlock_version, paths=paths)
        return launch._replace(rules=rules), _READ_ONLY_FOLDER if is_read_only else None

    def _paths_for(self, grant: LeaseGrant, launch: LaunchSpec) -> dict[str, list[str]]:
        if self._allow_list is None:
            hidden = (self._layout.top, private_folders.links_folder())
            self._allow_list = AllowList(self._policy, map(str, hidden))
        choices = Choices(
            cwd=None if grant.spec.snapshot else launch.cwd,
            program=launch.argv[0],
            env=launch.env,
            needs=grant.spec.needs,
            shared_paths=grant.shared_paths,
        )
        return self._allow_list.paths_for(choices)

    def _folders_to_read(self, lease: LeaseRecord) -> list[str]:
        top = self._layout.top
        data_sets = [Version.of(self._layout.data_sets(), data).files for data in lease.data]
        return real_paths(map(str, [top / "spare", make_private(top / "hooks"), *data_sets]))

    def _folders_to_write(self, lease: LeaseRecord, grant: LeaseGrant) -> list[str]:
        layout = self._layout
        folders: list[str | bytes] = [
            jobs_part_of(layout.folder(lease).path, is_confined=True),
            str(layout.home(lease.user)),
            str(layout.tmpdir(lease.user)),
        ]
        if lease.has_snapshot:
            folders.append(layout.workspace(lease).files)
        if grant.spec.requirements:
            folders.append(str(make_private(layout.environments(lease.user))))
        return real_paths(folders)
