"""Real installations of gpubus, each in a virtual environment of its own, and labs that use them.

Building and installing need git and a package index, so only the system tests use this module.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib

from packaging.requirements import Requirement

from support.cluster import ROOT
from support.lab import Lab

RELEASE_0_3 = "668d7f256f7c38cf47b1cb261d143ea9d9402ca2"


def run(*command, **options):
    """Run a command that must succeed, and return its stdout."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_working_tree(folder):
    """Copy into `folder` what a commit of the whole working tree would hold."""
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def copy_commit(commit, folder):
    """Copy the files of an earlier commit into `folder`."""
    found = subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True)
    assert found.returncode == 0, f"this clone lacks {commit}. Run: git fetch --unshallow"
    folder.mkdir(parents=True)
    run("git", "archive", "--output", folder / "source.tar", commit, cwd=ROOT)
    with tarfile.open(folder / "source.tar") as archive:
        archive.extractall(folder, filter="tar")
    return folder


def build_wheels(source, folder):
    """Fill `folder` with wheels of the gpubus in `source` and of its pinned dependencies."""
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--wheel-dir", folder]
    run(*pip_wheel, "--constraint", source / "constraints.txt", source)
    return folder


def requirements_of(extra=None):
    """Return what pyproject.toml requires: at run time, or for one extra."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return [Requirement(each) for each in listed]


class Installation:
    """A virtual environment that starts with no package in it."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.bin = folder / "bin"
        self.python = self.bin / "python"
        (self.site_packages,) = folder.glob("lib/*/site-packages")

    def pip(self, *arguments):
        return run(sys.executable, "-m", "pip", "--python", self.python, *arguments)

    def install(self, wheels):
        """Install the gpubus in a folder of wheels, over any gpubus that is here."""
        (wheel,) = wheels.glob("gpubus-*.whl")
        self.pip("install", "--no-compile", "--no-index", "--find-links", wheels, wheel)

    def borrow(self, name, extras=()):
        """Link in a package of the tests' own environment, and those that it requires.

        This spares a second download of torch, which can be several gigabytes.
        """
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (self.site_packages / top).exists():
                (self.site_packages / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            marker = needed.marker
            if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                self.borrow(needed.name, needed.extras)

    def serve(self, machine):
        """Make this the gpubus and the Python of a `Cluster`, and of the jobs that it submits."""
        machine.installation = self
        machine.command = [self.bin / "gpubus"]
        machine.env["PATH"] = f"{self.bin}:/usr/bin:/bin"
        machine.env.pop("PYTHONPATH", None)
        machine.env.pop("PYTHONDONTWRITEBYTECODE", None)  # pip was told not to compile.


class InstalledLab(Lab):
    """A lab in which each machine has its own installation, so that each can be upgraded alone.

    A machine gets the gpubus in `wheels`, as that attribute is when the machine is added.
    """

    def __init__(self, folder, wheels):
        self.wheels = wheels
        super().__init__(folder)

    def machine(self, name, machine_id=None):
        machine = super().machine(name, machine_id)
        installation = Installation(self._folder / name / "venv")
        installation.install(self.wheels)
        installation.serve(machine)
        return machine

    def _board_for_confined_jobs(self):
        return ""  # Release 0.3 refuses the setting, and an upgraded host must do without it.
