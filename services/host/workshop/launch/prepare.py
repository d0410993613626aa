"""Does all that must come between a grant and its keeper: files, environment, gang and term."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from gpubus.home.addresses import Address
from gpubus.home.job_key import JobKey
from gpubus.messages import levels
from gpubus.messages.frames import LeaseGrant, Rank
from gpubus.model.errors import GpubusError
from gpubus.model.job_variables import with_additions
from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.records import LeaseRecord, RankReady, UpdateGate
from gpubus.services.host.workshop.facts import HostFacts
from gpubus.services.host.workshop.files.layout import Layout, jobs_part_of
from gpubus.services.host.workshop.launch import (
    builds,
    environments,
    frameworks,
    gang_port,
    temporary_folders,
    warm_entry,
)
from gpubus.services.host.workshop.launch.confinement import private_folders
from gpubus.services.host.workshop.launch.confinement.confiner import Confiner
from gpubus.services.host.workshop.launch.containers import container, images, mounts
from gpubus.services.host.workshop.launch.job_folder import FolderBuilder
from gpubus.services.host.workshop.launch.launch_specs import LaunchSpecBuilder
from gpubus.services.host.workshop.launch.packages import notebooks
from gpubus.services.host.workshop.launch.packages.bytecode import BytecodeCompiler
from gpubus.services.host.workshop.launch.packages.plan import plan_for
from gpubus.services.host.workshop.launch.stale_code import StaleCodeCheck

_HOME = b"GPUBUS_HOME"


class _Gate:
    """What the core has told a gated lease so far. The core's side is in `leases/gates.py`."""

    def __init__(self) -> None:
        self.port: int | None = None
        self.has_port = asyncio.Event()
        self.is_open = asyncio.Event()
        self.held_port: gang_port.GangPort | None = None  # Only the rank that picks it has one.


class Preparer:
    """Gets each lease ready to start."""

    def __init__(
        self,
        *,
        layout: Layout,
        facts: HostFacts,
        builder: LaunchSpecBuilder,
        login: environments.LoginEnvironment,
        folders: FolderBuilder,
        compiler: BytecodeCompiler,
        children: ChildProcesses,
        post: Callable[[RankReady], None],
    ) -> None:
        self._layout = layout
        self._facts = facts
        self._builder = builder
        self._login = login
        self._folders = folders
        self._compiler = compiler
        self._children = children
        self._post = post
        self._confiner = Confiner(layout, facts.confinement, dict(facts.tools))
        self._stale_code = StaleCodeCheck()
        self._gates: dict[int, _Gate] = {}  # By lease number, as are the warnings.
        self._warnings: dict[int, str] = {}

    def expect(self, lease: LeaseRecord) -> None:
        """Get ready for the lease's `UpdateGate`, which may come before `prepare` has begun."""
        if lease.is_gated():
            self._gates[lease.number] = _Gate()

    def steer(self, steer: UpdateGate) -> None:
        if gate := self._gates.get(steer.lease.number):
            if steer.port and gate.port is None:
                gate.port = steer.port
                gate.has_port.set()
            if steer.go:
                gate.is_open.set()

    def warning_for(self, lease: LeaseRecord) -> str | None:
        """Return what the job's owner should be told of how the job started."""
        return self._warnings.get(lease.number)

    def release(self, lease: LeaseRecord) -> None:
        """Forget the lease, and give up its gang's port."""
        self._warnings.pop(lease.number, None)
        self._compiler.on_lease_ended(lease.number)
        gate = self._gates.pop(lease.number, None)
        if gate and gate.held_port:
            gate.held_port.close()

    async def prepare(self, lease: LeaseRecord, grant: LeaseGrant) -> LaunchSpec:
        """Return the launch once the job may start, or raise NotBuilt, GpubusError or OSError."""
        if grant.lease.is_rendezvous:
            launch = self._builder.rendezvous(lease, grant)
        elif lease.synthetic:
            launch = self._builder.synthetic(lease, grant)
        else:
            launch = await self._prepare_users_job(lease, grant)
        if gate := self._gates.get(lease.number):
            if grant.rank:
                launch = await self._meet_gang(gate, launch, grant, grant.rank)
            await gate.is_open.wait()
            if gate.held_port:
                gate.held_port.stop_listening()
        if launch.has_container and not grant.lease.is_build:
            launch = container.with_variables_inside(launch, grant.spec)
        return launch

    async def _prepare_users_job(self, lease: LeaseRecord, grant: LeaseGrant) -> LaunchSpec:
        spec = grant.spec
        if grant.is_confined and spec.image:
            raise GpubusError(container.WHY_NOT_CONFINED.format(host=self._facts.name))
        if grant.is_confined:
            os.mkdir(jobs_part_of(self._layout.folder(lease).path, is_confined=True), 0o700)
        cwd = (
            await self._folders.prepare(lease, grant, spec.snapshot) if spec.snapshot else spec.cwd
        )
        base_env = {} if spec.keeps_environment_on(self._facts.machine) else await self._login.get()
        if grant.is_confined:
            base_env = private_folders.shareable(base_env)
        launch = self._builder.build(lease, grant, cwd, base_env)
        self._write_key(lease, grant, launch)
        if grant.is_confined:
            launch, folder_warning = await self._confiner.confine(lease, grant, launch)
        else:
            launch, folder_warning = await temporary_folders.with_usable_folders(launch)
        if port_variable := await frameworks.torchrun_port(spec, launch, self._facts.ledger):
            launch = launch._replace(env=with_additions(launch.env, port_variable))
        if spec.image:
            launch = await self._in_container(launch, lease, grant)
        else:
            launch = await self._with_scripts(launch, grant)
        code_warning = None
        if not spec.snapshot:
            code_warning = await self._stale_code.warning(
                cwd, spec.argv, grant.waited_s, launch.rules
            )
        if warning := "; ".join(filter(None, [code_warning, folder_warning])):
            self._warnings[lease.number] = warning
        return launch

    def _write_key(self, lease: LeaseRecord, grant: LeaseGrant, launch: LaunchSpec) -> None:
        """Put the job's key in its lease's folder. A host of release 0.3 has made it none."""
        facts = self._facts
        if not (grant.job_key and facts.gateway):
            return
        spec = grant.spec
        key = JobKey(
            secret=grant.job_key,
            gateway=facts.gateway,
            cluster=facts.cluster,
            host=facts.name,
            number=lease.number,
            job_id=lease.job_id,
            user=lease.user,
            workspace=self._layout.workspace(lease).files if spec.snapshot else None,
            keeps_environment=spec.keeps_environment_on(facts.machine),
            inherited_home=None if _HOME in spec.env_names else launch.env.get(_HOME),
            is_supported=levels.JOB_KEYS.is_known_at(grant.full_level),
        )
        with contextlib.suppress(OSError):  # The keeper's claim then fails too, and says why.
            key.write(jobs_part_of(launch.folder, is_confined=grant.is_confined))

    async def _with_scripts(self, launch: LaunchSpec, grant: LeaseGrant) -> LaunchSpec:
        """Return the launch with the job's `--requirements` and `--setup` before its command."""
        spec = grant.spec
        script = ""
        build_scripts = {}
        plan = None
        if spec.requirements:
            of_job = launch
            if grant.lease.is_build:  # Its command is `true`, with the job's as the arguments.
                of_job = launch._replace(argv=launch.argv[1:] or launch.argv)
            tools = dict(self._facts.tools)
            plan = await plan_for(spec, of_job, self._layout.environments(grant.user), tools)
            self._compiler.expect(grant.lease.number, plan.shared, launch.rules)
            launch = launch._replace(env=plan.env)
            build_scripts[plan.name] = plan.build
            script = plan.finish + plan.enter
        build = builds.script_for(grant, build_scripts)
        if grant.lease.is_build:
            return builds.build_launch(launch, build)
        if spec.warm:
            why_cold = launch.why_cold or warm_entry.why_cold(grant, launch, plan, build)
            if plan and not why_cold:
                return await warm_entry.enter(launch, plan, self._children)
            launch = launch._replace(why_cold=why_cold)
        if spec.interactive == "notebook":
            launch = notebooks.with_cache(launch, self._layout.environments(grant.user))
            launch = await notebooks.with_installer(launch, self._layout.environments(grant.user))
        script = build + script
        if spec.setup:
            script += environments.setup_script(launch, spec.setup)
        return environments.with_script_first(launch, script) if script else launch

    async def _in_container(
        self, launch: LaunchSpec, lease: LeaseRecord, grant: LeaseGrant
    ) -> LaunchSpec:
        """Return the launch in the job's `--image`, or else that of a build which pulls it."""
        spec = grant.spec
        cache = self._layout.environments(grant.user)
        image = await asyncio.to_thread(images.cached_image, spec.image, launch, self._facts, cache)
        pull = builds.script_for(grant, {image.folder.name: image.pull})
        if grant.lease.is_build:
            return builds.build_launch(container.for_the_host(launch), pull)
        if spec.interactive == "notebook":
            launch = notebooks.with_cache(launch, cache)
        top = self._layout.workspace(lease).files if spec.snapshot else spec.cwd
        hooks = bytes(self._layout.top / frameworks.HOOKS_FOLDER)
        binds = await asyncio.to_thread(mounts.binds_for, spec, launch, top, hooks)
        gpus = self._builder.real_gpus(lease, grant)
        return container.in_container(launch, spec, image, binds, gpus, first=pull)

    async def _meet_gang(
        self, gate: _Gate, launch: LaunchSpec, grant: LeaseGrant, rank: Rank
    ) -> LaunchSpec:
        """Open or reach the gang's port, tell the core, and add the gang's variables."""
        host = rank.meeting.address
        if rank.picks_the_port():
            gate.held_port = gang_port.GangPort(host, self._facts.gang_ports, grant.job_id)
            gate.port = gate.held_port.port
        else:
            await gate.has_port.wait()
            assert gate.port is not None
            await gang_port.reach(Address(host, gate.port))
        self._post(RankReady(number=grant.lease.number, port=gate.port))
        interfaces = _encoded(gang_port.interface_variables(rank))
        additions = {name: value for name, value in interfaces.items() if name not in launch.env}
        additions |= _encoded(gang_port.gang_variables(grant, rank, gate.port))
        additions |= frameworks.lightning_hook(grant.spec, self._layout.top)
        return launch._replace(env=with_additions(launch.env, additions))


def _encoded(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(key): os.fsencode(value) for key, value in variables.items()}
