"""Runs JupyterLab in a job. Its token is the job's result, which only the job's owner may read.

The kernel runs the job's `python`. Other jobs share that Python's environment, so the kernel gets a
virtual environment of its own on top. It sees every package below it, and takes `%pip install`.

What the job's environment lacks of JupyterLab, ipykernel and pip comes from a **cached install**: a
folder with that one package and its dependencies. The host keeps one for each user and version of
Python, until `gpubus prune`. The kernel looks in these folders last, and never in JupyterLab's.
"""

# ruff: noqa: E402
from __future__ import annotations

import sys

# `python -c` looks in the job's folder first, where a `secrets.py` would hide the standard one.
sys.path = [folder for folder in sys.path if folder]

import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# The first release of each package that will do.
LEAST_RELEASE = {"jupyterlab": 4, "ipykernel": 6, "pip": 0}
LOOK_EVERY_S = 0.05
AUTOSAVE_S = 30

DESCRIBE_PYTHON = """\
import sys
sys.path = [folder for folder in sys.path if folder]
if sys.version_info < (3, 8):
    sys.exit("error: a notebook needs Python 3.8 or later, and %s is older." % sys.executable)
import json, platform, sysconfig
from importlib import metadata
releases = {}
for name in sys.argv[1:]:
    for found in metadata.distributions(name=name):
        releases.setdefault(name, int(found.version.split(".")[0]))
print(json.dumps({
    "executable": sys.executable,
    "venv": sys.prefix if sys.prefix != sys.base_prefix else None,
    "site_folders": [folder for folder in sys.path if folder.endswith("-packages")],
    "platform": "-".join([sysconfig.get_config_var("SOABI"), *platform.libc_ver()]),
    "releases": releases,
}))
"""
# The token is added to the arguments here, where `ps` does not show it. As an argument, it
# overrides any configuration file of the account's that would turn tokens off.
START_JUPYTERLAB = """\
import sys
sys.path = [folder for folder in sys.path if folder]
token_file, cached, *arguments = sys.argv[1:]
if cached:
    sys.path.insert(0, cached)
with open(token_file) as file:
    arguments.append("--IdentityProvider.token=" + file.read())
from jupyterlab.labapp import main
main(argv=arguments)
"""
DEFAULT_SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosaveInterval": AUTOSAVE_S},
}


class CannotInstall(Exception):
    """The job's Python lacks a package, and the installer has failed or is missing."""


class Python(NamedTuple):
    """The job's Python, as DESCRIBE_PYTHON finds it."""

    executable: str
    venv: str | None  # The virtual environment that it is in.
    site_folders: list[str]
    platform: str  # Pythons that agree in this can use the same compiled packages.
    releases: dict[str, int]  # The major release of each package of LEAST_RELEASE that it has.

    def has(self, package: str) -> bool:
        return package in self.releases and self.releases[package] >= LEAST_RELEASE[package]

    def prefixes(self) -> list[Path]:
        """Return the folders in whose `share` and `etc` its packages put Jupyter's extensions."""
        folders = map(Path, self.site_folders)
        return [each.parents[2] for each in folders if each.match("lib*/python*/*-packages")]


def find_python() -> Python:
    """Describe the Python that `gpubus run -- python` would get, or else this one."""
    program = shutil.which("python")
    if program is None or os.path.basename(os.path.realpath(program)).startswith("python2"):
        program = sys.executable
    command = [program, "-c", DESCRIBE_PYTHON, *LEAST_RELEASE]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Python(**json.loads(output.splitlines()[-1]))


def cached_install(package: str, python: Python, lease: Path) -> Path:
    """Return the folder with this package, and install it there if no earlier job has."""
    cached = Path(os.environ["GPUBUS_JUPYTER_CACHE"], python.platform, package)
    if cached.exists():
        return cached
    host = os.environ["GPUBUS_HOST"]
    print(f"gpubus: installing {package} on {host}, for later notebooks too", file=sys.stderr)
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=cached.parent) as draft:
        files = Path(draft, package)
        wanted = f"{package}>={LEAST_RELEASE[package]}"
        if not install(["--quiet", "--target", str(files), wanted], python, lease):
            raise CannotInstall(f"{python.executable} needs {wanted}, which cannot be installed.")
        try:
            files.rename(cached)
        except OSError:
            if not cached.exists():  # Otherwise another notebook has installed it meanwhile.
                raise
    return cached


def install(arguments: list[str], python: Python, lease: Path) -> bool:
    """Run the host's uv, or in a container the image's pip or uv. Return whether that worked."""
    for_uv = ["pip", "install", "--no-cache", "--python", python.executable]
    variables = {}
    if "GPUBUS_UV" in os.environ:
        hosts_uv = json.loads(os.environ["GPUBUS_UV"])
        command = [hosts_uv["path"], *for_uv, *hosts_uv["arguments"]]
        variables = hosts_uv["variables"]
    elif python.has("pip"):
        command = [python.executable, "-m", "pip", "install", "--no-input", "--no-warn-conflicts"]
        variables = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0"}
    elif uv := shutil.which("uv"):
        command = [uv, *for_uv]
    else:
        print(f"gpubus: {python.executable} has neither pip nor uv.", file=sys.stderr)
        return False
    env = {**os.environ, **variables}
    # In the job's own folder, uv would obey the project's constraints.
    return subprocess.run([*command, *arguments], env=env, cwd=lease, stdout=2).returncode == 0


def make_kernel_venv(python: Python, lease: Path) -> Path:
    """Return a virtual environment that only this job has, with all that a kernel needs.

    It is in the lease's `venv`, which the host removes when the job ends.
    """
    cached = [] if python.has("ipykernel") else [cached_install("ipykernel", python, lease)]
    if not python.has("pip"):
        try:
            cached.append(cached_install("pip", python, lease))
        except CannotInstall:
            print("gpubus: this notebook has no pip, so %pip will not work.", file=sys.stderr)
    venv = lease / "venv"
    lines = []
    if python.venv is None or Path(python.venv).resolve() != venv.resolve():
        venv = venv / "kernel"
        subprocess.run([python.executable, "-Im", "venv", "--without-pip", venv], check=True)
        lines += [f"import site; site.addsitedir({each!a})" for each in python.site_folders]
    lines += [f"import sys; sys.path.append({str(each)!a})" for each in cached]
    site_folder = next(venv.glob("lib/python*/site-packages"))
    # Python reads these files in the order of their names.
    (site_folder / "zz_gpubus_notebook.pth").write_text("".join(f"{line}\n" for line in lines))
    for name in ("pip", "pip3"):  # Otherwise `!pip install` would find a pip that jobs share.
        script = venv / "bin" / name
        if not script.exists():
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(f"{venv}/bin/python")} -m pip "$@"\n')
            script.chmod(0o755)
    return venv


def write_configuration(folder: Path, venv: Path) -> None:
    kernel = {
        "argv": [f"{venv}/bin/python", "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Python 3 (ipykernel)",  # Notebooks record it, so it is the usual one.
        "language": "python",
        "metadata": {"debugger": True},
    }
    files = {
        "share/jupyter/kernels/python3/kernel.json": kernel,
        "etc/jupyter/labconfig/default_setting_overrides.json": DEFAULT_SETTINGS,
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(json.dumps(content))


def server_variables(folder: Path, venv: Path, prefixes: list[Path]) -> dict[str, str]:
    """Return the environment of the server, which its kernels and terminals inherit."""

    def before(name: str, folders: list[Path]) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    prefixes = [folder, venv, *prefixes]
    additions = {
        "PATH": str(venv / "bin"),
        "VIRTUAL_ENV": str(venv),
        "PIP_USER": "0",  # A conda or pixi job has 1, which pip refuses in a virtual environment.
        "JUPYTER_PATH": before("JUPYTER_PATH", [each / "share/jupyter" for each in prefixes]),
        "JUPYTER_CONFIG_PATH": before(
            "JUPYTER_CONFIG_PATH", [each / "etc/jupyter" for each in prefixes]
        ),
        # The kernels' sockets are here. A socket's path may have only 107 bytes.
        "JUPYTER_RUNTIME_DIR": f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}/runtime",
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "JP_LSP_VIRTUAL_DIR": str(folder / "language-servers"),
    }
    # A job that is submitted from the notebook is spared the variables that this one lists.
    added = [*json.loads(os.environ.get("GPUBUS_ADDED", "[]")), *additions.items()]
    env = {**os.environ, **additions, "GPUBUS_ADDED": json.dumps(added)}
    env["PATH"] = before("PATH", [venv / "bin"])
    for name in ("GPUBUS_UV", "GPUBUS_JUPYTER_CACHE"):  # These were for this script alone.
        env.pop(name, None)
    return env


def server_arguments(port: int) -> list[str]:
    return [
        "--no-browser",
        "--allow-root",
        "--ServerApp.log_level=WARN",
        "--LabApp.log_level=WARN",
        "--ServerApp.ip=127.0.0.1",
        f"--ServerApp.port={port}",
        "--ServerApp.port_retries=0",
        "--ServerApp.base_url=/",
        "--ServerApp.certfile=",
        "--ServerApp.keyfile=",
        f"--ServerApp.root_dir={os.getcwd()}",
        # Over TCP, any account on the host could subscribe to a kernel's output.
        "--KernelManager.transport=ipc",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",  # It would install in a shared environment.
    ]


def wait_until_listening(server: subprocess.Popen[bytes], port: int, folder: Path) -> bool:
    """Return True once the server listens on the port, or False if the server ends first."""
    while server.poll() is None:
        # The server writes this file only if the port was free. Another program may have taken it.
        if any(folder.glob("runtime/jpserver-*.json")):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True
        time.sleep(LOOK_EVERY_S)
    return False


def write_secret(path: Path, text: str) -> None:
    fd, draft = tempfile.mkstemp(dir=path.parent)  # Only this account can read it.
    with open(fd, "w") as file:
        file.write(text)
    os.rename(draft, path)


def serve(lease: Path) -> int:
    """Run JupyterLab until it ends, and return its exit code."""
    python = find_python()
    cached = None if python.has("jupyterlab") else cached_install("jupyterlab", python, lease)
    venv = make_kernel_venv(python, lease)
    folder = lease / "jupyter"
    folder.mkdir(mode=0o700)
    write_configuration(folder, venv)
    token = "t" + secrets.token_hex(24)  # The letter keeps Jupyter from reading it as a number.
    write_secret(folder / "token", token)
    command = [python.executable, "-c", START_JUPYTERLAB, str(folder / "token"), str(cached or "")]
    port = int(os.environ["GPUBUS_PORT"])
    command += server_arguments(port)
    prefixes = python.prefixes()
    if cached:
        command[1:1] = ["-I", "-S"]  # The job's packages may be of releases that it cannot use.
        command.append(f"--app-dir={cached}/share/jupyter/lab")
        prefixes.append(cached)
    server = subprocess.Popen(command, env=server_variables(folder, venv, prefixes))
    # The server gets the signal too, and may be in the middle of saving a notebook.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if wait_until_listening(server, port, folder):
        write_secret(lease / "result.0", token)
    code = server.wait()
    return code if code >= 0 else 128 - code


def main() -> int:
    # Leaving by an exception removes a cached install that is half made.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return serve(Path(os.environ["GPUBUS_LEASE_FOLDER"]))
    except subprocess.CalledProcessError as error:  # The program has said why.
        return error.returncode
    except CannotInstall as error:
        sys.exit(
            f"error: {error}\n"
            "Add jupyterlab to the job's environment or image, or let this host reach an index."
        )
    except OSError as error:
        sys.exit(f"error: the notebook cannot start: {error}")


if __name__ == "__main__":
    sys.exit(main())
