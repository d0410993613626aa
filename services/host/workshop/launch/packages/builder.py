"""What gpubus needs to know of one kind of environment."""

import contextlib
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpubus.home.requirements.record import LocalProject
from gpubus.model.job_variables import Environment, with_additions
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch.packages.own_copy import own_environment_in


class Request(NamedTuple):
    """One job's wish for an environment."""

    file: str  # The requirements file, as an absolute path.
    launch: LaunchSpec  # The job outside any environment. Scripts run with its `cwd` and `env`.
    environments: Path  # The folder of this user's environments, which the job may write.
    snapshot_top: str | None  # The job's own copy of its snapshot. None for a job in place.
    env_names: tuple[bytes, ...]  # The variables that the submitter gave, as with `--env`.
    tools: Mapping[str, str]  # The path of each tool that the host has, such as "conda".
    is_interactive: bool = False

    @property
    def scratch(self) -> Path:
        """A private folder for a build's own files. It goes when the lease ends."""
        return Path(own_environment_in(self.launch.folder), ".build")

    def write_scratch(self, name: str, lines: Iterable[str]) -> str:
        """Write a file in that folder, and return its path."""
        self.scratch.mkdir(0o700, parents=True, exist_ok=True)
        (self.scratch / name).write_bytes(b"".join(os.fsencode(line) + b"\n" for line in lines))
        return str(self.scratch / name)

    @property
    def cache(self) -> Path:
        """The folder in which each installer keeps its downloads, in a subfolder of its own."""
        return self.environments / "cache"

    @property
    def cwd(self) -> str:
        return os.fsdecode(self.launch.cwd)

    @property
    def variables(self) -> dict[str, str]:
        return {os.fsdecode(name): os.fsdecode(value) for name, value in self.launch.env.items()}


class Builder(ABC):
    """Builds one kind of environment.

    A builder is made in a thread that has the job's rights, and `facts` and `build_script` are
    called there. So they may read the job's files, and may raise GpubusError.
    """

    # The folders of code to install for each job on top of the shared environment, which has only
    # what they depend on.
    projects: Sequence[LocalProject] = ()

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def facts(self) -> Iterable[bytes]:
        """Return all that decides what is installed. Jobs with equal facts share an environment."""

    @abstractmethod
    def build_script(self, shared: Path) -> str:
        """Return the shell commands that make the environment at `shared`, which does not exist.

        They run in a subshell that ends at the first failure, under a lock, and must need no GPU.
        The caller write-protects the result and marks it ready.
        """

    def prefix(self, shared: Path) -> Path:
        """Return the folder that has the environment's bin/ and lib/."""
        return shared

    def uv_script(self) -> str:
        """Return the shell commands that set `uv` and `$uv_flags` up to install `projects`."""
        raise NotImplementedError

    def command(self) -> list[bytes]:
        """Return the job's command, less any first words that only enter the environment."""
        return list(self.request.launch.argv)

    def read_only(self, env: Environment) -> Environment:
        """Return the variables of a job that has no copy, and so must leave its packages alone."""
        return env

    def is_intact(self, shared: Path) -> bool:
        """Return whether a finished environment can still be used. If not, it is built again."""
        return (self.prefix(shared) / "bin/python").exists()

    def can_be_copied(self) -> bool:
        """Return whether it is a virtual environment, of which a job can get a copy.

        With any other, a job's own packages go in a folder that PYTHONUSERBASE names.
        """
        return False

    def job_script(self, shared: Path) -> str:
        """Return the shell commands that each job's own shell runs first, such as activation hooks.

        A job that has any cannot start warm.
        """
        return ""

    @abstractmethod
    def activated(self, env: Environment, folder: Path) -> Environment:
        """Return the variables of a job that runs in the environment, or in a copy, at `folder`."""


def in_venv(env: Environment, venv: Path) -> Environment:
    """Return the variables that a virtual environment's `activate` would leave."""
    env = {name: value for name, value in env.items() if name != b"PYTHONHOME"}
    return with_additions(env, {b"VIRTUAL_ENV": bytes(venv), b"PATH": bytes(venv / "bin")})


def digests_of(paths: Iterable[str]) -> Iterator[bytes]:
    """Yield a digest of the content of each of the files that can be read."""
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()


def name_for(facts: Iterable[bytes]) -> str:
    """Return a folder's name that differs whenever the facts do."""
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(hashlib.sha256(fact).digest())
    return digest.hexdigest()[:20]
