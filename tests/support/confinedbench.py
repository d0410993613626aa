"""A workshop that confines its jobs, in a made-up account's home that is full of things to keep."""

import os
import sys
from itertools import count
from typing import NamedTuple

import pytest

from gpubus.home.paths import Home, make_private
from gpubus.home.settings import HostSettings
from gpubus.messages.frames import LeaseGrant
from gpubus.messages.jobs import Lease
from gpubus.messages.outcomes import Outcome
from gpubus.messages.specs import JobSpec, pack_env
from gpubus.services.host.accounts.confinement import policy_of
from gpubus.services.host.keeper import landlock
from support.workshopbench import FACTS, WorkshopBench

KEPT_FILES = (
    ".bashrc",
    ".ssh/authorized_keys",
    ".config/systemd/user/gpubus.service",
    ".config/gpubus/user.key",
    ".local/state/gpubus/scheduler/journal.db",
    ".local/state/gpubus/backups/1.tar",
    ".local/state/gpubus/standby/copy/user.key",
    ".local/state/gpubus/hosts/box/ledger.db",
    ".local/state/gpubus/hosts/box/jobs/bob/9.9/stdout.0",
    ".local/state/gpubus/hosts/box/work/bob/9.1/files/model",
    ".local/state/gpubus/hosts/box/cache/bob/chunk",
    ".local/state/gpubus/hosts/box/data/bob/00/files/x",
    ".local/state/gpubus/hosts/box/envs/bob/e/ready",
    ".local/state/gpubus/hosts/box/homes/bob/notes",
    "../witnesses/one",
)


def needs_landlock(version):
    reason = f"it needs version {version} of Landlock"
    return pytest.mark.skipif(landlock.kernel_version() < version, reason=reason)


class Ran(NamedTuple):
    outcome: Outcome
    stdout: str
    stderr: str


class ConfinedBench(WorkshopBench):
    def __init__(self, top, monkeypatch, *, version=None, **settings):
        self.account_home = top / "account"
        monkeypatch.setenv("HOME", str(self.account_home))
        monkeypatch.setenv("GPUBUS_WITNESS_DIR", str(top / "witnesses"))
        self.kept = [self.account_home / name for name in KEPT_FILES]
        for path in self.kept:
            make_private(path.parent)
            path.write_text("kept\n")
        home = Home(self.account_home / ".local/state/gpubus", self.account_home / ".config/gpubus")
        policy = policy_of(home, HostSettings(name="box", **settings), is_root=False)
        if version is not None:
            policy = policy._replace(landlock_version=version)
        super().__init__(home.hosts / "box", FACTS._replace(confinement=policy))
        self._ids = count(101)

    def begin(self, command, *, user="ann", cwd=None, env=(), is_confined=True, shared=(), **spec):
        """Start a shell line or an argv: in place if there is a `cwd`, and else in a snapshot."""
        argv = ("/bin/sh", "-c", command) if isinstance(command, str) else command
        if cwd:
            spec.update(cwd=os.fsencode(cwd), machine="machine")
        else:
            spec.setdefault("snapshot", self.snapshot({}))
        spec.setdefault("origin", "machine")
        path = f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"
        variables = {"PATH": path, "ACCOUNT": self.account_home, **dict(env)}
        job_id = next(self._ids)
        grant = LeaseGrant(
            job_id=job_id,
            user=user,
            lease=Lease(host="box", vlan=10, number=job_id, gpus=()),
            spec=JobSpec(argv=tuple(map(os.fsencode, argv)), **spec),
            env=pack_env({os.fsencode(k): os.fsencode(v) for k, v in variables.items()}),
            shared_paths=tuple(map(os.fsencode, shared)),
            is_confined=is_confined,
        )
        return self.start_grant(grant)

    async def finish(self, command, **options):
        lease = self.begin(command, **options)
        return Ran(await self.ending(lease), self.log(lease), self.stderr(lease))

    async def said(self, command, **options):
        """Return the output of a job that must succeed."""
        ran = await self.finish(command, **options)
        assert ran.outcome.is_success(), ran
        return ran.stdout

    async def reached(self, paths, **options):
        """Return which of the files a job can read, and which it can write, by their names."""
        line = 'for f; do (: <"$f") && echo "read $f"; (: >>"$f") && echo "write $f"; done; true'
        said = await self.said(("/bin/sh", "-c", line, "sh", *paths), **options)
        pairs = (each.split(" ", 1) for each in said.splitlines())
        return {f"{verb} {os.path.basename(path)}" for verb, path in pairs}
