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
following a link, or else with the job's own rights (`jobs_rights.py`).
"""

import asyncio
import os
from collections.abc import Mapping

from gpubus.home.paths import make_private
from gpubus.messages.frames import LeaseGrant
from gpubus.model.text import path_text, some_of
from gpubus.services.host.keeper.landlock import Rules
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.tools import installation_of
from gpubus.services.host.workshop.facts import ConfinementPolicy
from gpubus.services.host.workshop.files.data.versions import Version
from gpubus.services.host.workshop.files.layout import Layout, jobs_part_of
from gpubus.services.host.workshop.launch.confinement import named_paths, private_folders
from gpubus.services.host.workshop.launch.confinement.allow_list import AllowList, Choices
from gpubus.services.host.workshop.launch.confinement.barriers import (
    is_within,
    is_within_any,
    real_paths,
)

_READ_ONLY_FOLDER = (
    "it is confined, and cannot make files in its folder; with --snapshot, or in a shared path, "
    "it could"
)
_UNREADABLE = (
    "it is confined, and cannot read {paths}. --needs opens a folder that is not private, and "
    "the host's admin can allow any with the setting confine_read"
)


class Confiner:
    """Confines the jobs of one workshop."""

    def __init__(self, layout: Layout, policy: ConfinementPolicy, tools: Mapping[str, str]) -> None:
        self._tools = tools
        self._layout = layout
        self._policy = policy
        self._allow_list: AllowList | None = None  # It is made for the first confined job.

    async def confine(
        self, lease: LeaseRecord, grant: LeaseGrant, launch: LaunchSpec
    ) -> tuple[LaunchSpec, str | None]:
        """Return the confined launch, and a warning for its owner of what it will be denied."""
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
        named = named_paths.in_the_command(spec, launch.env)
        paths = self._paths_for(grant, launch, [*named, *named_paths.links_in(launch.cwd)])
        paths["read"] += self._folders_to_read(lease)
        if program := self._tools.get(spec.requirements_kind or ""):
            paths["read"].append(installation_of(program))
        own_folders = self._folders_to_write(lease, grant)
        paths["write"] += own_folders
        # Each rank is a domain of its own, and needs this right to reach another's socket. Other
        # jobs go without it, as no file can be renamed into a folder where it would gain a right.
        if grant.rank:
            paths["connect"] += own_folders
        warnings = []
        cwd = os.path.realpath(os.fsdecode(launch.cwd))
        if cwd != "/" and not is_within_any(cwd, paths["write"]):
            warnings.append(_READ_ONLY_FOLDER)
        if denied := _out_of_reach([*named, *map(os.fsdecode, spec.needs)], paths):
            shown = [path_text(os.fsencode(path))[-100:] for path in denied]
            warnings.append(_UNREADABLE.format(paths=some_of(shown, 3)))
        rules = Rules(version=self._policy.landlock_version, paths=paths)
        return launch._replace(rules=rules), "; ".join(warnings) or None

    def _paths_for(
        self, grant: LeaseGrant, launch: LaunchSpec, mentioned: list[str]
    ) -> dict[str, list[str]]:
        if self._allow_list is None:
            hidden = (self._layout.top, private_folders.links_folder())
            self._allow_list = AllowList(self._policy, map(str, hidden))
        needs = grant.spec.needs
        if grant.spec.requirements:  # It may lie outside the working folder.
            needs += (os.path.join(launch.cwd, grant.spec.requirements),)
        choices = Choices(
            cwd=None if grant.spec.snapshot else launch.cwd,
            program=grant.spec.argv[0],
            env=launch.env,
            needs=needs,
            shared_paths=grant.shared_paths,
            mentioned=tuple(mentioned),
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
        if grant.spec.requirements or grant.spec.interactive == "notebook":
            folders.append(str(make_private(layout.environments(lease.user))))
        return real_paths(folders)


def _out_of_reach(named: list[str], paths: dict[str, list[str]]) -> list[str]:
    """Return the named paths that exist, and that the job can neither open nor list."""
    allowed = [path for each in paths.values() for path in each]
    return [
        path
        for path in dict.fromkeys(named)
        # A link such as /dev/stdout leads elsewhere for the job than for this process.
        if not (is_within(path, "/dev") or is_within(path, "/proc"))
        and path != "/"
        and os.path.exists(path)
        and not is_within_any(os.path.realpath(path), allowed)
    ]
