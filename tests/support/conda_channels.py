"""A folder that serves as a conda channel and as a Python index, for machines with no internet."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

from support.wheels import make_wheel

HOOK = 'export FROM_HOOK="hook in ${CONDA_PREFIX##*/}"\n'


def make_channel(folder, scratch):
    """Fill the folder with conda-forge's Python and pip, and with some tiny packages of each kind.

    conda has `greeter` 1 and 2, a program with both kinds of activation, and `tiny` 1, a module.
    The index, in simple/, has setuptools, `tiny` 2 and `small` 1 and 2.
    """
    records = _download(folder, scratch)
    for version in ("1", "2"):
        files = {
            "bin/greet": f"#!/bin/sh\necho greeter {version}\n",
            "etc/conda/activate.d/greeter.sh": HOOK,
            "etc/conda/env_vars.d/greeter.json": '{"FROM_PACKAGE": "a b"}',
        }
        records.append(_make_package(folder, "greeter", version, files))
    module = {
        "lib/python3.12/site-packages/tiny.py": "VERSION = 'from conda'",
        "lib/python3.12/site-packages/tiny-1.dist-info/METADATA": "Name: tiny\nVersion: 1\n",
    }
    records.append(_make_package(folder, "tiny", "1", module))
    for subdir in {record["subdir"] for record in records}:
        index = {"info": {"subdir": subdir}, "packages": {}, "packages.conda": {}}
        for record in (each for each in records if each["subdir"] == subdir):
            kind = "packages.conda" if record["fn"].endswith(".conda") else "packages"
            index[kind][record["fn"]] = record
        (folder / subdir / "repodata.json").write_text(json.dumps(index))
    _make_python_index(folder / "simple")


def _download(folder, scratch):
    command = ["micromamba", "create", "--quiet", "--yes", "--download-only"]
    command += ["--prefix", scratch / "env", "--override-channels", "--channel", "conda-forge"]
    env = os.environ | {"CONDA_PKGS_DIRS": str(scratch / "packages")}
    subprocess.run([*command, "python=3.12", "pip"], env=env, check=True)
    records = []
    for path in scratch.glob("packages/**/info/repodata_record.json"):
        record = json.loads(path.read_text())
        del record["url"], record["channel"]
        (folder / record["subdir"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path.parents[2] / record["fn"], folder / record["subdir"])
        records.append(record)
    shutil.rmtree(scratch)
    return records


def _make_package(folder, name, version, files):
    index = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": []}
    index |= {"subdir": "noarch", "noarch": "generic"}
    info = {"info/index.json": json.dumps(index), "info/files": "\n".join(files)}
    path = folder / f"noarch/{name}-{version}-0.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        for member_name, text in (info | files).items():
            member = tarfile.TarInfo(member_name)
            member.size = len(text)
            member.mode = 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    data = path.read_bytes()
    return index | {"fn": path.name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def _make_python_index(folder):
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "setuptools"]
    subprocess.run([*download, "--dest", folder / "setuptools"], check=True)
    for name, version in (("tiny", 2), ("small", 1), ("small", 2)):
        (folder / name).mkdir(exist_ok=True)
        make_wheel(folder / name, version, name=name)
    for project in folder.iterdir():
        links = [f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in project.iterdir()]
        (project / "index.html").write_text("\n".join(links))
