"""Finds a job's image in its host's cache, or else makes the script that pulls it.

An image is kept beside the user's environments and in their form, so `prune` frees it as it does
them. Its folder is named for the runtime and for what identifies the image: a file's content, the
id in Podman's store, or the name in a registry. So a registry is asked only once for each name.
"""

import hashlib
import json
import os
import shlex
import subprocess
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gpubus.home.paths import make_private
from gpubus.model.errors import GpubusError
from gpubus.model.images import Image, parse_image
from gpubus.model.software import APPTAINER, PODMAN, PODMAN_WITHOUT_GPUS, runtimes_for
from gpubus.services.host.container_runtimes import path_for
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.facts import HostFacts
from gpubus.services.host.workshop.files.layout import PACKAGES_FILE
from gpubus.services.host.workshop.job_scripts import PULL_IMAGE
from gpubus.services.host.workshop.launch.containers import folders
from gpubus.services.host.workshop.launch.environments import FAILURE_FILE, host_python

LOOKUP_PATIENCE_S = 60.0
# From HOME. An account with none of these has never used Podman, and so has no store.
_SIGNS_OF_A_STORE = (".local/share/containers/storage", ".config/containers/storage.conf")
_SYSTEMS_SIGNS_OF_A_STORE = ("/var/lib/containers/storage", "/etc/containers/storage.conf")
_FIND_THE_STORE = (b"HOME", b"XDG_CONFIG_HOME", b"XDG_DATA_HOME", b"XDG_RUNTIME_DIR")


class CachedImage(NamedTuple):
    """An image that is in the host's cache, or will be once `pull` has run."""

    runtime: str  # APPTAINER or PODMAN.
    program: str
    folder: Path
    pull: str  # A shell script, which is empty if the image is ready.

    @property
    def root(self) -> str:
        return f"{self.folder}/root"


def cached_image(reference: str, launch: LaunchSpec, facts: HostFacts, cache: Path) -> CachedImage:
    """Return the job's image, and keep it from being pruned. It reads files, so it blocks."""
    image = parse_image(reference)
    podman = facts.path_of(PODMAN) or facts.path_of(PODMAN_WITHOUT_GPUS)
    programs = {APPTAINER: facts.path_of(APPTAINER), PODMAN: podman}
    usable = [(name, path) for name in runtimes_for(reference) if (path := programs[name])]
    if not usable:
        raise GpubusError(f"{facts.name} no longer has a runtime for its image")
    runtime, program = usable[0]
    if image.is_file():
        image = image._replace(location=os.path.join(os.fsdecode(launch.cwd), image.location))
        identity = _digest_of_file(image.location)
    else:
        image = _from_the_store(image, podman, launch)
        identity = image.location
    name = hashlib.sha256(f"{runtime} {identity}".encode()).hexdigest()[:20]
    folder = make_private(cache) / f"image-{name}"
    Path(launch.folder, PACKAGES_FILE).write_bytes(bytes(folder))
    try:
        os.utime(folder / "ready")
    except FileNotFoundError:
        scratch = f"{folders.make_container_folder(launch.folder)}/scratch"
        command = [program]
        if runtime != APPTAINER:
            command = folders.private_podman(program, folders.container_folder_in(launch.folder))
        order = {
            "reference": reference,
            "source": image.source,
            "location": image.location,
            "is_on_loopback": image.is_on_loopback(),
            "runtime": runtime,
            "command": command,
            "path": path_for(program),
            "accounts_podman": podman,
            "folder": str(folder),
            "scratch": scratch,
            "failure": f"{launch.folder}/{FAILURE_FILE}",
        }
        pull = shlex.join([host_python(), "-I", "-S", "-c", PULL_IMAGE, json.dumps(order)])
        return CachedImage(runtime, program, folder, pull=f"{pull} </dev/null >&2 || exit\n")
    return CachedImage(runtime, program, folder, pull="")


def _digest_of_file(path: str) -> str:
    # An OSError would be taken for the host's fault, and the job would be tried elsewhere.
    if not os.path.isfile(path):
        raise GpubusError(f"its image, {path}, is not a file on its host")
    try:
        status = os.stat(path)
        return _digest(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise GpubusError(f"its image, {path}, cannot be read: {error.strerror}") from None


@lru_cache
def _digest(path: str, _stamp: tuple[int, int, int]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _from_the_store(image: Image, podman: str | None, launch: LaunchSpec) -> Image:
    """Return the image by its id if the account's own Podman has it, and otherwise as it is."""
    name = image.location if image.source == "store" else image.local_name
    if name and podman and (image_id := _id_in_the_store(name, podman, launch)):
        return Image("store", image_id)
    if image.source == "store":
        raise GpubusError(
            f"Podman on its host has no image {name} for the job's account. Build it there, or "
            "send it with `podman save -o image.tar` and --image image.tar"
        )
    return image


def _id_in_the_store(name: str, podman: str, launch: LaunchSpec) -> str | None:
    home = os.fsdecode(launch.env.get(b"HOME", b"/"))
    signs = (*(f"{home}/{sign}" for sign in _SIGNS_OF_A_STORE), *_SYSTEMS_SIGNS_OF_A_STORE)
    if b"XDG_DATA_HOME" not in launch.env and not any(map(os.path.exists, signs)):
        return None
    env = {key: launch.env[key] for key in _FIND_THE_STORE if key in launch.env}
    try:
        found = subprocess.run(
            [podman, "image", "inspect", "--format={{.Id}}", name],
            env=env | {b"PATH": os.fsencode(path_for(podman))},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=LOOKUP_PATIENCE_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise GpubusError(f"Podman on its host does not say whether it has {name}") from None
    return found.stdout.decode().strip() or None
