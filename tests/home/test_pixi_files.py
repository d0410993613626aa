"""pixi's workspaces: which environment a job gets, and what is refused at submit."""

import pytest

from gpubus.api.submit.batch import describe_job
from gpubus.home.requirements.kinds import kind_of, read_requirements
from gpubus.home.requirements.pixi_files import Workspace
from gpubus.model.errors import InputError
from support.projects import write_files, write_project

MANIFEST = """\
[workspace]
channels = ["conda-forge"]
platforms = ["osx-arm64", "linux-64"]
[dependencies]
python = "3.12.*"
[target.osx-arm64.dependencies]
appnope = "*"
[activation]
scripts = ["all.sh"]
env = { WHERE = "anywhere", KEPT = "yes" }
[target.unix.activation]
scripts = ["unix.sh"]
env = { WHERE = "unix" }
[tasks]
train = "python train.py"
[feature.gpu]
platforms = ["linux-64"]
activation.scripts = ["gpu.sh"]
tasks = { train = "torchrun train.py", profile = "nsys", both = "a" }
[feature.mac]
platforms = ["osx-arm64"]
tasks.both = "b"
[environments]
gpu = { features = ["gpu"], solve-group = "one" }
mac = ["mac"]
"""
LOCK = """\
version: 6
environments:
  default:
    packages:
      linux-64:
      - conda: https://conda.anaconda.org/conda-forge/linux-64/python-3.12.1-h1_0_cpython.conda
packages:
- conda: https://conda.anaconda.org/conda-forge/linux-64/jq-1.8-h1_0.conda
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pixi.toml").write_text(MANIFEST)
    return tmp_path


def test_a_pyproject_is_pixis_only_if_it_has_a_workspace(folder):
    for tables, kind in (
        ("", "uv"),
        ("[tool.pixi.package]", "uv"),
        ("[tool.pixi.project]", "pixi"),
    ):
        write_project(folder, "mine", more=tables)
        assert kind_of(str(folder / "pyproject.toml")) == kind


def test_a_feature_overrides_the_default_and_a_target_overrides_its_feature(folder):
    gpu = Workspace("pixi.toml", str(folder)).environment("gpu", "linux-64")
    assert gpu.tasks["train"] == "torchrun train.py"
    assert gpu.scripts == [f"{folder}/gpu.sh", f"{folder}/unix.sh"]
    assert gpu.variables == {"WHERE": "unix", "KEPT": "yes"}


@pytest.mark.parametrize(
    ("command", "env", "expected"),
    [
        ("python -e gpu", {}, "default"),
        ("python", {"PIXI_ENVIRONMENT_NAME": "gpu"}, "gpu"),
        ("python", {"PIXI_ENVIRONMENT_NAME": "dev", "PIXI_PROJECT_ROOT": "/other"}, "default"),
        ("pixi run train -e gpu", {}, "default"),
        ("pixi run --locked --environment=gpu train", {}, "gpu"),
        ("pixi run -e default train", {"PIXI_ENVIRONMENT_NAME": "gpu"}, "default"),
        ("pixi run profile", {}, "gpu"),
    ],
)
def test_the_command_and_then_the_variable_choose_the_environment(folder, command, env, expected):
    assert Workspace("pixi.toml", str(folder)).choose(env, command.split()) == expected


def test_the_environment_of_the_submitters_pixi_shell_goes_with_the_job(folder, monkeypatch):
    monkeypatch.setenv("PIXI_ENVIRONMENT_NAME", "gpu")
    batch = describe_job(["true"], {"requirements": "pixi.toml"})
    assert batch.given == {b"PIXI_ENVIRONMENT_NAME": b"gpu"}


def test_a_lock_leads_to_its_manifest_its_scripts_and_its_projects(folder):
    sources = '[tool.uv.sources]\nbase = { path = "../base" }\nunused = { path = "../gone" }'
    write_project(folder / "lib", "lib", dependencies=["Base>1"], more=sources)
    write_project(folder / "base", "base")
    manifest = MANIFEST + '[pypi-dependencies]\nlib = { path = "lib", editable = true }'
    write_files(folder, {"pixi.toml": manifest, "gpu.sh": ""})
    (folder / "pixi.lock").write_bytes(LOCK.replace("\n", "\r\n").encode("utf-8-sig"))
    found = read_requirements("pixi.lock", str(folder), {})
    assert found.files == [f"{folder}/{name}" for name in ("pixi.toml", "pixi.lock", "gpu.sh")]
    projects = [(each.folder, each.is_editable) for each in found.projects]
    assert projects == [(f"{folder}/lib", True), (f"{folder}/base", False)]


@pytest.mark.parametrize(
    ("files", "command", "message"),
    [
        ({"pixi.toml": "[workspace"}, "true", "pixi.toml is not valid TOML"),
        ({"pixi.toml": "[tasks]"}, "true", "pixi.toml: it has no pixi workspace"),
        ({"pixi.toml": "workspace.platforms = 'linux-64'"}, "true", "at `workspace.platforms`"),
        ({"pixi.toml": MANIFEST + "[pypi-dependencies]\na.path = 'gone'"}, "true", "a: gone is"),
        ({}, "pixi run -e mac true", "pixi workspace platform add linux-64"),
        ({}, "pixi run -e cuda true", "Choose one of these: default, gpu, mac"),
        ({}, "pixi run both", "in several environments: gpu, mac"),
        ({"pixi.lock": LOCK}, "pixi run profile", "it lacks the environment 'gpu'"),
        (
            {"pixi.lock": LOCK, "pixi.toml": MANIFEST.replace("python =", "jq =")},
            "true",
            "lacks jq",
        ),
        ({"pixi.lock": f"<<<<<<< HEAD\n{LOCK}"}, "true", "pixi.lock: it has a conflict"),
        ({"pixi.lock": ""}, "true", "pixi.lock: pixi did not write it"),
    ],
)
def test_what_cannot_be_built_is_refused_at_submit(folder, files, command, message):
    write_files(folder, files)
    with pytest.raises(InputError) as refusal:
        describe_job(command.split(), {"requirements": "pixi.toml"})
    assert message in str(refusal.value)
