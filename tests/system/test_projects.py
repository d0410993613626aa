"""Jobs that install their own project, from pip's files and uv's. This needs a package index."""

import subprocess

import pytest
import uv

from support.projects import write_files, write_project
from support.wheels import make_wheel

pytestmark = pytest.mark.system

SHOW = (
    "import mine, tiny, importlib.metadata as m; print(mine.NAME, tiny.VERSION, m.version('mine'))"
)
WITH_WHEELS = '[tool.uv]\nfind-links = ["wheels"]\n'


@pytest.fixture
def lab(shared):
    (shared.work / "wheels").mkdir()
    for version in (1, 2):
        make_wheel(shared.work / "wheels", version, name="tiny")
    make_wheel(shared.work / "wheels", 7, name="gpubus_test_extra")
    return shared


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_an_edit_of_the_code_installs_nothing_and_each_job_has_its_own_code(lab):
    write_project(lab.work, "first", dependencies=["tiny==1"], extra=["gpubus_test_extra"])
    (lab.work / "r.txt").write_text("--find-links wheels\n-e .[more]\n")
    before = files_in(lab.work)
    run = ("run", "--requirements", "r.txt", "--snapshot", "--")
    first = lab.ok(*run, "python", "-c", f"{SHOW}; import gpubus_test_extra")
    assert (first.stdout, "installing" in first.stderr) == (b"first 1 1.0\n", True)

    write_project(lab.work, "second", dependencies=["tiny==1"], extra=["gpubus_test_extra"])
    second = lab.ok(*run, "say-name")
    assert (second.stdout, "installing" in second.stderr) == (b"second\n", False)
    in_a_shell = lab.ok(*run, "sh", "-c", "say-name && pip show mine tiny | grep -c ^Name")
    assert in_a_shell.stdout == b"second\n2\n"

    where = "import mine; print(mine.__file__)"
    in_place = lab.ok("run", "--requirements", "r.txt", "--in-place", "--", "python", "-Bc", where)
    assert in_place.stdout.decode() == f"{lab.work}/src/mine/__init__.py\n"
    assert "job's requirements" not in in_place.stderr
    assert files_in(lab.work) == before


EXTENSION = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "%s", -1, NULL};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
SETUP = """
import tiny  # As the extensions of torch import torch.
from setuptools import Extension, setup
setup(name="fast", version="1", ext_modules=[Extension("fast", ["fast.c"])])
"""


def test_an_extension_is_compiled_once_for_each_source_and_is_no_output(lab):
    requirements = "--find-links wheels\ntiny==2\n-e libs/fast\n"
    files = {"libs/fast/setup.py": SETUP, "r.txt": requirements}
    write_files(lab.work, files | {"libs/fast/fast.c": EXTENSION % "one"})
    before = files_in(lab.work)
    code = "import fast; print(fast.__doc__); open('result', 'w')"
    run = ("run", "--requirements", "r.txt", "--snapshot", "--", "python", "-c", code)
    assert lab.ok(*run).stdout == b"one\n"
    again = lab.ok(*run)
    assert (again.stdout, "installing" in again.stderr) == (b"one\n", False)
    write_files(lab.work, {"libs/fast/fast.c": EXTENSION % "two"})
    edited = lab.ok(*run)
    assert (edited.stdout, "job's requirements" in edited.stderr) == (b"two\n", False)
    assert files_in(lab.work) == before | {"result"}


def test_a_lock_is_obeyed_and_uv_run_chooses_extras(lab):
    options = {"dependencies": ["tiny<3"], "extra": ["gpubus_test_extra"], "more": WITH_WHEELS}
    write_project(lab.work, "locked", **options)
    lock = [uv.find_uv_bin(), "lock", "--quiet", "--upgrade-package", "tiny==1"]
    subprocess.run(lock, cwd=lab.work, env=lab.env, check=True)
    before = files_in(lab.work)
    run = ("run", "--snapshot", "--requirements")
    assert lab.ok(*run, "uv.lock", "--", "python", "-c", SHOW).stdout == b"locked 1 1.0\n"
    same = lab.ok(*run, "pyproject.toml", "--", "uv", "run", "python", "-c", SHOW)
    assert (same.stdout, "installing" in same.stderr) == (b"locked 1 1.0\n", False)

    extra = ("python", "-c", "import gpubus_test_extra as extra; print(extra.VERSION)")
    assert "No module named" in lab.gpubus(*run, "uv.lock", "--", *extra).stderr
    assert lab.ok(*run, "uv.lock", "--", "uv", "run", "--extra", "more", *extra).stdout == b"7\n"
    assert files_in(lab.work) == before


def test_a_workspace_with_no_lock_gets_its_members_and_keeps_its_folder_clean(lab):
    root = (
        '[project]\nname = "top"\nversion = "1"\ndependencies = ["mine"]\n'
        '[dependency-groups]\ndev = ["gpubus_test_extra"]\n'
        '[tool.uv.workspace]\nmembers = ["packages/*"]\n'
        "[tool.uv.sources]\nmine = { workspace = true }\n"
    )
    write_files(lab.work, {"pyproject.toml": root})
    write_project(lab.work / "packages/mine", "member", dependencies=["tiny<2"])
    before = files_in(lab.work)
    command = ("--", "uv", "run", "python", "-Bc", f"{SHOW}; import gpubus_test_extra")
    env = {"PIP_FIND_LINKS": str(lab.work / "wheels")}
    for files in ("--in-place", "--snapshot"):
        ran = lab.ok("run", files, "--requirements", "pyproject.toml", *command, env=env)
        assert ran.stdout == b"member 1 1.0\n"
    assert files_in(lab.work) == before
