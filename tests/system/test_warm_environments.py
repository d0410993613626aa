"""`--warm` with `--requirements`. A small package stands in for torch."""

import json

import pytest

from support.wheels import make_wheel

pytestmark = pytest.mark.system

TORCH = {
    "torch/__init__.py": """
import os, types
IMPORTED_BY = os.getpid()
cuda = types.SimpleNamespace(is_initialized=lambda: False, device_count=lambda: 0)
default_generator = types.SimpleNamespace(seed=lambda: None)
def set_num_threads(count): pass
""",
    "torch/_dynamo.py": "",
}
PORTRAIT = """
import json, multiprocessing, os, shutil, sys
import mine, torch

def name():
    return mine.NAME

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        in_a_worker = pool.apply(name)
    facts = [*sys.path, sys.prefix, sys.executable, shutil.which("python"), mine.__file__]
    facts += [os.environ["PATH"], os.environ["VIRTUAL_ENV"]]
    facts += sorted(os.environ.keys() - {"_", "SHLVL"})
    for own_folder in (os.getcwd(), os.environ["GPUBUS_LEASE_FOLDER"]):
        facts = [fact.replace(own_folder, "OWN") for fact in facts]
    print(json.dumps([mine.NAME, in_a_worker, torch.IMPORTED_BY, facts]))
"""
BACKEND = """
import os, zipfile

def build_editable(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.pth", os.path.abspath("src"))
        metadata = "Metadata-Version: 2.1\\nName: mine\\nVersion: 1"
        wheel.writestr("mine-1.dist-info/METADATA", metadata)
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    return "mine-1-py3-none-any.whl"
"""
PROJECT = """
[project]
name = "mine"
version = "1"
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
WITH_FILE = ("--snapshot", "--requirements", "r.txt")


@pytest.fixture
def project(shared):
    work = shared.work
    for folder in ("wheels", "src"):
        (work / folder).mkdir()
    make_wheel(work / "wheels", 1, name="torch", files=TORCH)
    (work / "r.txt").write_text("--no-index\n--find-links wheels\ntorch==1\n-e .\n")
    (work / "pyproject.toml").write_text(PROJECT)
    (work / "backend.py").write_text(BACKEND)
    (work / "portrait.py").write_text(PORTRAIT)
    return shared


def last_job(cluster):
    return cluster.json("jobs", "--all")[-1]


def test_jobs_share_a_template_from_the_first_on_and_each_sees_its_own_project(project):
    templates, portraits = [], []
    for name, flags in (("first", ["--warm"]), ("second", ["--warm"]), ("third", [])):
        (project.work / "src/mine.py").write_text(f"NAME = {name!r}")
        result = project.ok("run", *WITH_FILE, *flags, "--", "python", "portrait.py")
        own_name, in_a_worker, imported_by, portrait = json.loads(result.stdout)
        job = last_job(project)
        assert (job["start"], job["start_reason"]) == ("warm" if flags else "cold", None)
        assert (own_name, in_a_worker) == (name, name)
        templates.append(imported_by)
        portraits.append(portrait)
    assert templates[0] == templates[1] != templates[2]
    assert portraits[0] == portraits[1] == portraits[2]


def test_a_job_that_cannot_be_forked_says_why_and_still_has_its_project(project):
    (project.work / "src/mine.py").write_text("NAME = 'mine'")
    show = "import mine; print(mine.NAME)"
    for words, why in (
        (("--", "python", "-O", "-c", show), "no interpreter option"),
        (("--", "python", "-c", f"{show} # pip"), "might install packages"),
    ):
        assert project.ok("run", *WITH_FILE, "--warm", *words).stdout == b"mine\n"
        assert why in last_job(project)["start_reason"]
