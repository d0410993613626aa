"""Which of the host's paths a job's container has. Each keeps its path inside."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from gpubus.messages.specs import JobSpec
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch.packages import notebooks

# These name folders in which programs keep their files, and which should outlast a container.
_FOLDER_VARIABLES = (
    b"HOME",
    b"TMPDIR",
    b"XDG_CACHE_HOME",
    b"HF_HOME",
    b"HF_HUB_CACHE",
    b"HF_DATASETS_CACHE",
    b"TORCH_HOME",
    b"WANDB_DIR",
    notebooks.CACHE_VARIABLE,
)
# The host's would hide the image's own.
_SYSTEM_FOLDERS = ("/", "/bin", "/etc", "/lib", "/opt", "/sbin", "/usr", "/usr/local", "/var")


class Bind(NamedTuple):
    source: str
    target: str
    is_read_only: bool = False

    def as_option(self) -> str:
        """Return the `--mount` option that both runtimes take. Its value is a line of CSV."""
        fields = [f"source={self.source}", f"destination={self.target}"]
        quoted = ['"' + field.replace('"', '""') + '"' for field in fields]
        return ",".join(["--mount=type=bind", *quoted, *(["ro"] if self.is_read_only else [])])


def binds_for(spec: JobSpec, launch: LaunchSpec, top: bytes, hooks: bytes) -> list[Bind]:
    """Return the job's mounts, each before those inside it. It looks at the disk, so it blocks.

    `top` is the top of the job's snapshot or else its working folder, and `hooks` is the folder of
    the code that gpubus may add to a gang's PYTHONPATH.
    """
    is_read_only = dict.fromkeys(_writable_paths(spec, launch, top), False)
    for mount in spec.data:
        is_read_only[os.path.realpath(os.path.join(top, mount.path))] = True
    if spec.gang:
        os.makedirs(hooks, 0o700, exist_ok=True)
        is_read_only[hooks] = True
    binds = {}
    for path, flag in is_read_only.items():
        # Links to the path, and `pwd -P`, may use its real name.
        source = os.fsdecode(os.path.realpath(path))
        for target in (os.fsdecode(os.path.normpath(path)), source):
            if os.path.isabs(path) and target not in _SYSTEM_FOLDERS and os.path.exists(source):
                binds[target] = Bind(source, target, is_read_only=flag)
    return [binds[target] for target in sorted(binds) if not _is_behind_a_link(target, binds)]


def _writable_paths(spec: JobSpec, launch: LaunchSpec, top: bytes) -> Iterator[bytes]:
    yield from (b"/tmp", top, os.fsencode(launch.folder), *spec.needs)
    yield from (launch.env[name] for name in _FOLDER_VARIABLES if name in launch.env)
    if spec.shared:
        yield spec.shared.path


def _is_behind_a_link(target: str, binds: dict[str, Bind]) -> bool:
    """Tell whether the path is a link, or has one, in a folder that the container has anyway."""
    outer = (each for each in binds.values() if target.startswith(f"{each.target}/"))
    return any(
        binds[target].source != each.source + target.removeprefix(each.target) for each in outer
    )
