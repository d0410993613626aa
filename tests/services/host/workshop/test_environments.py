"""--requirements, --setup and a project's defaults. Packages come from wheels made here."""

import pytest

from gpubus.api.submit.batch import describe_jobs
from gpubus.model.errors import InputError
from support.wheels import make_wheel

SHOW = ("--", "python", "-c", "import tiny, sys; print(tiny.VERSION, sys.prefix)")


@pytest.mark.system
def test_an_environment_is_built_once_for_each_content_and_a_failure_shows_why(shared):
    make_wheel(shared.work, 1)
    (shared.work / "base.txt").write_text("--no-index\n--find-links .\n-r more.txt\n")
    (shared.work / "more.txt").write_text("tiny==1\n")
    options = ("--requirements", "base.txt", "--snapshot")
    together = [shared.submit(*options, *SHOW) for _ in range(2)]
    shared.ok("wait", *together)
    outputs = {shared.ok("logs", job).stdout for job in together}
    built = [b"installing" in shared.ok("logs", job, "--stderr").stdout for job in together]
    assert (len(outputs), sorted(built)) == (1, [False, True])
    assert outputs == {shared.ok("run", "--requirements", "base.txt", *SHOW).stdout}

    (shared.work / "more.txt").write_text("tiny==2\n")
    failed = shared.gpubus("run", *options, *SHOW)
    assert failed.returncode == 1 and "No matching distribution found for tiny==2" in failed.stderr
    assert "its requirements could not be installed" in failed.stderr
    assert shared.json("prune")["freed_bytes"] > 2**20
    assert not list(shared.home.hosts.glob("box/envs/*/*/"))


def test_the_setup_line_prepares_the_jobs_own_shell_and_leaves_its_arguments_alone(shared):
    (shared.work / "activate").write_text('export READY="yes $#"')
    line = ("--", "sh", "-c", 'echo "$READY" "$@"', "sh", "a b", "$HOME")
    assert shared.ok("run", "--setup", ". ./activate", *line).stdout == b"yes 0 a b $HOME\n"
    failed = shared.gpubus("run", "--setup", "echo 'no' >&2; exit 5", "--", "touch", "ran")
    assert (failed.returncode, "its setup line failed" in failed.stderr) == (5, True)
    assert not (shared.work / "ran").exists()
    assert "setup" not in shared.gpubus("run", "--setup", "true", "--", "false").stderr


def test_conda_activate_works_in_a_setup_line(shared):
    conda = shared.work / "conda"
    conda.write_text("#!/bin/sh\necho 'conda() { export ACTIVE=\"$2\"; }'\n")
    conda.chmod(0o755)
    command = ("run", "--setup", "conda activate x", "--", "printenv", "ACTIVE")
    assert shared.ok(*command, env={"CONDA_EXE": str(conda)}).stdout == b"x\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    return tmp_path


def test_a_projects_file_gives_defaults_that_options_override(project):
    (project / "requirements.txt").write_text("numpy\n")
    (project / ".gpubus.toml").write_text(
        'gpus = 2\nTime = "1h"\nwait-for-host = true\nsnapshot = true\nnodes = 2\n'
        'requirements = "requirements.txt"\n[env]\nSeed = 1\nB = "project"\n'
    )
    batch = describe_jobs([["x"]], {"gpus": 0, "env": {"B": "mine"}, "in_place": True, "ranks": 3})
    (spec,) = batch.specs
    assert (spec.gpus, spec.time_s, spec.wait_for_host, spec.gang) == (0, 3600, True, "ranks")
    assert (spec.requirements, batch.files) == (b"../requirements.txt", "in_place")
    assert batch.given == {b"Seed": b"1", b"B": b"mine"}


@pytest.mark.system
def test_requirements_from_above_the_folder_go_with_its_snapshot(shared):
    (shared.work / "sub").mkdir()
    (shared.work / "requirements.txt").write_text("-r other.txt\n")
    (shared.work / "other.txt").write_text("# Nothing.\n")
    command = (
        "run",
        "--snapshot",
        "--requirements",
        "../requirements.txt",
        "--",
        "printenv",
        "VIRTUAL_ENV",
    )
    assert b"/envs/" in shared.ok(*command, cwd=shared.work / "sub").stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("gpu = 1", "line 1: 'gpu' is not a job option.\nDid you mean 'gpus'"),
        ('\ngpus = "two"', "line 2: gpus must be a whole number"),
        ('failover = "no"', "true or false"),
        ("needs = 5", "a path or a list"),
        ('requirements = "missing.txt"', "cannot read"),
        ('requirements = "local.txt"', "line 2 installs the folder ., which has neither"),
        ("time = 1h", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_projects_file_says_where(project, text, words):
    (project / "local.txt").write_text("numpy\n-e .\n")
    (project / ".gpubus.toml").write_text(text)
    with pytest.raises(InputError, match=words) as error:
        describe_jobs([["x"]], {})
    assert ".gpubus.toml" in str(error.value)
