"""Stops a build from a clone without symlinks, which would silently lack three packages."""

from pathlib import Path

from setuptools import setup

for name in ("messages", "bus", "services"):
    if not (Path(__file__).parent / "src" / "gpubus" / name).is_dir():
        raise SystemExit(
            f"error: src/gpubus/{name} is not a link to the folder {name}/.\n"
            "  This clone was made without symlinks.\n"
            "  Clone again with: git clone -c core.symlinks=true"
        )

setup()
