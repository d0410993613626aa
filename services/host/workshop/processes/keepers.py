"""A workshop's pool of idle keepers, and the templates from which warm keepers are forked.

Starting a keeper takes a new Python, so a keeper that has finished a job is kept for the next. A
cold keeper starts each job as a new program. A warm keeper is a fork of a template, which has
imported torch already, and it starts each job as a fork of itself.
"""

import asyncio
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
from gpubus.services.host.child_processes import ChildProcesses
from gpubus.services.host.keeper.protocol import TOKEN_LENGTH, TOKEN_VARIABLE, LaunchSpec
from gpubus.services.host.keeper.registry import live_keepers
from gpubus.services.host.workshop.processes.warm import Recipe
from gpubus.services.host.workshop.self_check import BOOT_SCRIPT

MAX_TEMPLATES = 4
IDLE_KEEPER_S = 60.0  # The last idle keeper of each kind stays, so that a job need not wait.
IDLE_TEMPLATE_S = 30 * 60.0


@dataclass
class KeeperLink:
    """The socket to one keeper. Closing it tells an idle keeper to exit."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    idle_since_s: float = 0.0

    def send(self, launch: LaunchSpec) -> None:
        if not self.writer.is_closing():
            self.writer.write(launch.encode())

    async def receive(self) -> dict[str, Any]:
        """Return the keeper's next message, or an empty dict once the keeper is gone."""
        try:
            message: dict[str, Any] = json.loads(await self.reader.readline())
        except (OSError, ValueError):
            return {}
        return message

    def close(self) -> None:
        self.writer.close()


@dataclass
class Template:
    """A running template, with the socket on which it is asked for keepers, and its idle ones."""

    process: "subprocess.Popen[bytes]"
    requests: socket.socket
    idle: list[KeeperLink] = field(default_factory=list)
    used_s: float = 0.0


class KeeperPool:
    """Hands out keepers, and takes them back. It outlives the workshops that use its `folder`.

    If there is a `fork_server`, cold keepers are forked by the process at the other end of that
    socket, and not started as new programs.
    """

    def __init__(
        self,
        folder: Path,
        children: ChildProcesses,
        boot_script: str = BOOT_SCRIPT,
        fork_server: socket.socket | None = None,
    ) -> None:
        self.folder = folder
        self.children = children
        self._boot_script = boot_script
        self._fork_server = fork_server
        children.add_workshop_folder(folder)
        make_private(folder / "keepers")
        self._idle: list[KeeperLink] = []
        self._templates: dict[Recipe, Template] = {}
        self._own_children: list[subprocess.Popen[bytes]] = []

    async def take(self, recipe: Recipe | None) -> KeeperLink:
        """Return an idle keeper, or else a new one. It is warm if there is a recipe."""
        template = self._template(recipe) if recipe else None
        idle = template.idle if template else self._idle
        while idle:
            link = idle.pop()
            if not link.reader.at_eof():
                return link
            link.close()
        make_private(self.folder / "keepers")  # Someone may have deleted it.
        ours, theirs = socket.socketpair()
        with theirs:
            forker = template.requests if template else self._fork_server
            if forker:  # A new template finds the request waiting, once it has imported torch.
                socket.send_fds(forker, [b"k"], [theirs.fileno()])
            else:
                self._spawn(
                    [sys.executable, "-I", "-S", self._boot_script, "keeper"],
                    theirs,
                    _keeper_env(),
                    b"/",
                )
        return KeeperLink(*await asyncio.open_unix_connection(sock=ours))

    def give_back(self, link: KeeperLink, recipe: Recipe | None) -> None:
        link.idle_since_s = time.monotonic()
        if recipe is None:
            self._idle.append(link)
        elif template := self._templates.get(recipe):
            template.idle.append(link)
            template.used_s = link.idle_since_s
        else:
            link.close()

    async def preload(self, recipe: Recipe) -> bool:
        """Start a template, wait for it, and return whether it could import torch."""
        requests = self._template(recipe).requests
        return await asyncio.get_running_loop().sock_recv(requests, 1) == b"."

    def kill(self, recipe: Recipe) -> None:
        if template := self._templates.get(recipe):
            template.process.kill()
        self.retire(recipe)

    def retire(self, recipe: Recipe) -> None:
        """Let the template exit once it has served the requests that it has. Its jobs go on."""
        if template := self._templates.pop(recipe, None):
            template.requests.close()
            for link in template.idle:
                link.close()

    def tidy(self) -> None:
        """Reap the children that have exited, and end the templates and keepers long unused."""
        self._reap()
        now_s = time.monotonic()
        for recipe, template in list(self._templates.items()):
            if now_s - template.used_s > IDLE_TEMPLATE_S:
                self.retire(recipe)
        for idle in (self._idle, *(template.idle for template in self._templates.values())):
            while len(idle) > 1 and now_s - idle[0].idle_since_s > IDLE_KEEPER_S:
                idle.pop(0).close()

    def _reap(self) -> None:
        self.children.reap()
        self._own_children = [child for child in self._own_children if child.returncode is None]

    async def close(self) -> None:
        """End every template and idle keeper. Busy keepers carry on without a daemon."""
        for link in self._idle:
            link.close()
        for recipe in list(self._templates):
            self.kill(recipe)
        for _ in range(100):  # Wait up to a second, until only busy keepers are left.
            keepers = live_keepers(str(self.folder))
            self._reap()
            alive = {each.pid for each in keepers} | {child.pid for child in self._own_children}
            busy = {each.pid for each in keepers if each.job_id}
            if alive <= busy:
                return
            await asyncio.sleep(0.01)

    def _template(self, recipe: Recipe) -> Template:
        """Return the recipe's template. A new one may push out the least recently used."""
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
                argv = [os.fsdecode(recipe.python), *recipe.options, self._boot_script, "template"]
                process = self._spawn(argv, theirs, env, recipe.cwd)
            template = Template(process, ours)
            self._templates[recipe] = template
        template.used_s = time.monotonic()
        return template

    def _spawn(
        self, argv: list[str], link: socket.socket, env: dict[bytes, bytes], cwd: bytes
    ) -> "subprocess.Popen[bytes]":
        unread, pipe = os.pipe()  # Python must start on pipes: see keeper/boot.py.
        try:
            process = subprocess.Popen(
                [*argv, str(self.folder)],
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
        self.children.add(process)
        self._own_children.append(process)
        return process


def _keeper_env() -> dict[bytes, bytes]:
    """Return what a cold keeper needs of our environment: enough to start the same Python."""
    wanted = (b"LD_LIBRARY_PATH", b"LANG", b"LC_ALL", b"LC_CTYPE")
    return {key: os.environb[key] for key in wanted if key in os.environb}
