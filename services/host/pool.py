"""The host daemon's child processes: idle keepers, kept for reuse, and warm templates."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpubus.home.paths import make_private
from gpubus.services.host import keeper
from gpubus.services.host.keeper import processes
from gpubus.services.host.keeper.order import TOKEN_LENGTH, TOKEN_VARIABLE, Order
from gpubus.services.host.keeper.registry import live_keepers
from gpubus.services.host.warmth import Recipe

BOOT = os.path.join(os.path.dirname(keeper.__file__), "boot.py")
MAX_TEMPLATES = 4
IDLE_KEEPER_S = 60.0  # One cold keeper stays for good, so that the next job need not wait.
IDLE_TEMPLATE_S = 30 * 60.0


@dataclass
class Link:
    """A line to one keeper. Closing it tells an idle keeper to exit."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    idle_since_s: float = 0.0

    def send(self, order: Order) -> None:
        if not self.writer.is_closing():
            self.writer.write(order.encode())

    async def receive(self) -> dict[str, Any]:
        """Empty once the keeper is gone."""
        try:
            message: dict[str, Any] = json.loads(await self.reader.readline())
        except (OSError, ValueError):
            return {}
        return message

    def close(self) -> None:
        self.writer.close()


@dataclass
class Template:
    process: "subprocess.Popen[bytes]"
    requests: socket.socket
    idle: list[Link] = field(default_factory=list)
    used_s: float = 0.0


class Pool:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        make_private(folder / "keepers")
        self._idle: list[Link] = []
        self._templates: dict[Recipe, Template] = {}
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        processes.adopt_orphans()  # Those of a killed keeper, however well they hide.

    async def take(self, recipe: Recipe | None) -> Link:
        """An idle keeper, or else a new one: a warm one if there is a recipe."""
        template = self._template(recipe) if recipe else None
        idle = template.idle if template else self._idle
        while idle:
            if not (link := idle.pop()).reader.at_eof():
                return link
            link.close()
        ours, theirs = socket.socketpair()
        with theirs:
            if template:  # It finds the request waiting, once it has imported torch.
                socket.send_fds(template.requests, [b"k"], [theirs.fileno()])
            else:
                self._spawn(
                    [sys.executable, "-I", "-S", BOOT, "keeper"], theirs, _keeper_env(), b"/"
                )
        return Link(*await asyncio.open_unix_connection(sock=ours))

    def give_back(self, link: Link, recipe: Recipe | None) -> None:
        link.idle_since_s = time.monotonic()
        if recipe is None:
            self._idle.append(link)
        elif template := self._templates.get(recipe):
            template.idle.append(link)
            template.used_s = link.idle_since_s
        else:
            link.close()

    async def preload(self, recipe: Recipe) -> bool:
        """Starts a template and waits for it. False when it cannot import torch."""
        requests = self._template(recipe).requests
        return await asyncio.get_running_loop().sock_recv(requests, 1) == b"."

    def kill(self, recipe: Recipe) -> None:
        if template := self._templates.get(recipe):
            template.process.kill()
        self.retire(recipe)

    def retire(self, recipe: Recipe) -> None:
        """Its busy keepers carry on. It exits when it has served the requests that it holds."""
        if template := self._templates.pop(recipe, None):
            template.requests.close()
            for link in template.idle:
                link.close()

    def tidy(self) -> None:
        self.reap()
        now_s = time.monotonic()
        for recipe, template in list(self._templates.items()):
            if now_s - template.used_s > IDLE_TEMPLATE_S:
                self.retire(recipe)
        for idle in (self._idle, *(template.idle for template in self._templates.values())):
            while len(idle) > 1 and now_s - idle[0].idle_since_s > IDLE_KEEPER_S:
                idle.pop(0).close()

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if known := self._children.pop(child.si_pid, None):
                    known.wait()
                else:
                    os.waitpid(child.si_pid, 0)

    def own_pids(self) -> set[int]:
        """Any other child of the daemon is an orphan of some job."""
        return {*self._children, *(each.pid for each in live_keepers(str(self._folder)))}

    async def close(self) -> None:
        """Ends everything but busy keepers, which carry on without a daemon."""
        for link in self._idle:
            link.close()
        for recipe in list(self._templates):
            self.kill(recipe)
        for _ in range(100):
            busy = {each.pid: each.job_id for each in live_keepers(str(self._folder))}
            self.reap()
            if all(busy.get(pid) for pid in {*self._children, *busy}):
                return
            await asyncio.sleep(0.01)

    def _template(self, recipe: Recipe) -> Template:
        template = self._templates.get(recipe)
        if template is None or template.process.returncode is not None:
            self.retire(recipe)
            if len(self._templates) >= MAX_TEMPLATES:
                self.retire(min(self._templates, key=lambda old: self._templates[old].used_s))
            ours, theirs = socket.socketpair()
            ours.setblocking(False)
            # Each fork overwrites this with its lease's token, which needs the same length.
            env = {**dict(recipe.env), TOKEN_VARIABLE.encode(): b"0" * TOKEN_LENGTH}
            with theirs:
                argv = [os.fsdecode(recipe.python), BOOT, "template"]
                process = self._spawn(argv, theirs, env, recipe.cwd)
            template = self._templates[recipe] = Template(process, ours)
        template.used_s = time.monotonic()
        return template

    def _spawn(
        self, argv: list[str], link: socket.socket, env: dict[bytes, bytes], cwd: bytes
    ) -> "subprocess.Popen[bytes]":
        unread, pipe = os.pipe()
        try:
            process = subprocess.Popen(
                [*argv, str(self._folder)],
                stdin=link.fileno(),
                stdout=pipe,
                stderr=pipe,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        finally:
            os.close(unread)
            os.close(pipe)
        self._children[process.pid] = process
        return process


def _keeper_env() -> dict[bytes, bytes]:
    """All that a cold keeper needs of our environment: enough to start the same Python."""
    wanted = (b"LD_LIBRARY_PATH", b"LANG", b"LC_ALL", b"LC_CTYPE")
    return {key: os.environb[key] for key in wanted if key in os.environb}
