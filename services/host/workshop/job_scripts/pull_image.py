"""Unpacks a container image into a host's cache: `python -c THIS ORDER`.

ORDER is JSON, from launch/containers/images.py. The image's files go in `root/` of the order's
folder, and the file `ready` is made last. Several jobs may ask at once: one pulls, and the rest
wait for it. The workshop removes the scratch folder when the lease ends.
"""

from __future__ import annotations

import fcntl
import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

IMAGES_VARIABLES_FILE = ".gpubus-image-variables"  # At the top of an image that Podman will run.
GZIP_MAGIC = b"\x1f\x8b"


class PullFailed(Exception):
    """Its text says why, for the job's owner."""


def pull(order: dict[str, Any]) -> None:
    folder = Path(order["folder"])
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "ready").exists():
            return
        host = os.environ["GPUBUS_HOST"]
        print(f"gpubus: pulling {order['reference']} on {host}, for later jobs too", flush=True)
        if folder.exists():  # An earlier pull was stopped.
            run("chmod", "-R", "u+rwX", folder)
            shutil.rmtree(folder)
        folder.mkdir()
        root = folder / "root"
        if order["runtime"] == "apptainer":
            unpack_with_apptainer(order, root)
        else:
            unpack_with_podman(order, root)
        if not any(os.path.lexists(root / shell) for shell in ("bin/sh", "usr/bin/sh")):
            raise PullFailed("it has no /bin/sh, with which gpubus starts a job")
        run("sync", "-f", folder)
        (folder / "ready").touch()


def source_of(order: dict[str, Any]) -> str:
    """Return the image in the form that both runtimes take, with its transport."""
    location: str = order["location"]
    if order["source"] == "registry":
        return f"docker://{location}"
    if order["source"] == "store":
        run(order["accounts_podman"], "--log-level=error", "save", "--output=image.tar", location)
        return "docker-archive:image.tar"
    if order["source"] == "archive":
        return archive_source(location)
    return location


def archive_source(path: str) -> str:
    """Put an archive here under a plain name, since a transport reads a colon as a tag's start."""
    with open(path, "rb") as file:
        is_compressed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    if is_compressed:
        with gzip.open(path) as compressed, open("image.tar", "wb") as plain:
            shutil.copyfileobj(compressed, plain)
    else:
        os.symlink(path, "image.tar")
    try:
        with tarfile.open("image.tar") as archive:
            names = set(map(os.path.normpath, archive.getnames()))
    except tarfile.TarError:
        names = set()
    if "manifest.json" in names:
        return "docker-archive:image.tar"
    if "index.json" in names:
        return "oci-archive:image.tar"
    raise PullFailed("it is no archive from `docker save` or `podman save`")


def unpack_with_apptainer(order: dict[str, Any], root: Path) -> None:
    options = ["--sandbox", "--fix-perms", "--disable-cache"]
    if order["is_on_loopback"]:
        options.append("--no-https")
    run(*order["command"], "--silent", "build", *options, root, source_of(order))


def unpack_with_podman(order: dict[str, Any], root: Path) -> None:
    podman = order["command"]
    # `podman login` writes in the account's run folder, and this Podman has another.
    run_folder = os.environ.get("XDG_RUNTIME_DIR", f"/run/user/{os.getuid()}")
    if os.path.isfile(logins := f"{run_folder}/containers/auth.json"):
        os.environ.setdefault("REGISTRY_AUTH_FILE", logins)
    options = ["--tls-verify=false"] if order["is_on_loopback"] else []
    image_id = run(*podman, "pull", *options, source_of(order)).split()[-1]
    (image,) = json.loads(run(*podman, "image", "inspect", image_id))
    container = run(*podman, "create", "--network=none", image_id, "sh").strip()
    root.mkdir(0o755)
    with subprocess.Popen([*podman, "export", container], stdout=subprocess.PIPE) as export:
        options = ["--no-same-owner", "--same-permissions", "--anchored", "--exclude=dev/*"]
        run("tar", "--extract", "--file=-", *options, f"--directory={root}", stdin=export.stdout)
    if export.returncode:
        raise PullFailed("Podman could not unpack it")
    run("chmod", "-R", "u+rwX", root)
    pairs = (entry.partition("=") for entry in image["Config"].get("Env") or ())
    with open(root / IMAGES_VARIABLES_FILE, "x", encoding="utf-8") as file:
        for name, _, value in pairs:
            if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                file.write(f"command export {name}={shlex.quote(value)}\n")


def run(*command: str | Path, stdin: Any = None) -> str:
    """Run a program, and return its output. What it says on stderr goes to the job's log."""
    result = subprocess.run(command, stdin=stdin, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise PullFailed("its log says why")
    return result.stdout


def main(order: dict[str, Any]) -> None:
    os.umask(0o022)
    os.chdir(order["scratch"])
    os.environ["PATH"] = order["path"]
    for name in ("TMPDIR", "APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"):  # /tmp may be too small.
        os.environ[name] = order["scratch"]
    try:
        pull(order)
    except (PullFailed, OSError, EOFError) as error:
        Path(order["failure"]).write_text(f"its image could not be pulled: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
