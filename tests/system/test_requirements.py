"""Which jobs share an environment, and that none can change another's. No index is asked."""

import pytest

from support.cluster import held_until_released
from support.wheels import make_wheel

pytestmark = pytest.mark.system

OFFLINE = "--no-index\n--find-links wheels\n"
SHOW = ("--", "python", "-c", "import tiny; print(tiny.VERSION)")
INSTALL = "pip install --quiet --no-index --find-links wheels"


@pytest.fixture
def project(shared):
    (shared.work / "wheels").mkdir()
    for version in (1, 2):
        make_wheel(shared.work / "wheels", version)
    return shared


def test_a_variable_in_the_requirements_decides_the_environment(project):
    (project.work / "r.txt").write_text(OFFLINE + "tiny==${VERSION}\n")
    for version, is_built in (("1", True), ("2", True), ("1", False)):
        variables = {"VERSION": version, "UNRELATED": f"{is_built}"}
        result = project.ok("run", "--requirements", "r.txt", *SHOW, env=variables)
        assert (result.stdout.decode(), "installing" in result.stderr) == (f"{version}\n", is_built)


def test_pips_settings_and_a_folder_of_wheels_decide_it_too(project):
    (project.work / "r.txt").write_text(OFFLINE + "tiny\n")
    (project.work / "c.txt").write_text("tiny<2\n")
    command = ("run", "--requirements", "r.txt", *SHOW)
    assert project.ok(*command).stdout == b"2\n"
    assert project.ok(*command, env={"PIP_CONSTRAINT": "c.txt"}).stdout == b"1\n"
    make_wheel(project.work / "wheels", 3)
    assert project.ok(*command).stdout == b"3\n"


def test_a_wheel_that_pip_accepts_and_uv_refuses_is_installed_as_by_release_0_3(project):
    renamed = "tiny-3-py3-none-any.whl"
    (project.work / "wheels/tiny-1-py3-none-any.whl").rename(project.work / renamed)
    (project.work / "r.txt").write_text(f"--no-index\n./{renamed}\n")
    result = project.ok("run", "--requirements", "r.txt", *SHOW)
    assert result.stdout == b"1\n" and "so pip tries" in result.stderr


def test_two_jobs_that_install_their_own_folders_each_import_their_own(project):
    (project.work / "r.txt").write_text(OFFLINE + "tiny==1\n")
    jobs = {}
    for name in ("first", "second"):
        write_editable_project(project.work / name, name)
        line = f"{held_until_released(name)}; python -c 'import mine; print(mine.NAME)'"
        setup = f"pip install --quiet --no-index -e {name}"
        jobs[name] = project.shell(line, "--requirements", "r.txt", "--setup", setup)
        project.until_file(f"{name}.started")
    for name, job in jobs.items():
        project.release(name)
        project.ok("wait", job)
        assert project.ok("logs", job).stdout.decode() == f"{name}\n"
    later = project.gpubus("run", "--requirements", "r.txt", "--", "python", "-c", "import mine")
    assert "No module named 'mine'" in later.stderr
    assert not list(project.home.hosts.glob("box/jobs/*/*/venv"))


def test_no_other_way_of_changing_an_environment_reaches_a_later_job(project):
    (project.work / "r.txt").write_text(OFFLINE + "tiny==1\n")
    show = "python -c 'import tiny; print(tiny.VERSION)'"
    (project.work / "upgrade.py").write_text(
        f"import os; os.system('{INSTALL} tiny==2'); import tiny; print(tiny.VERSION)"
    )
    (project.work / "hidden.py").write_text("import upgrade")
    patch = "echo '; VERSION = 2' >> $(python -c 'import tiny; print(tiny.__file__)')"
    run = ("run", "--requirements", "r.txt")
    for command in (
        ("--shell", "--", f"{INSTALL} tiny==2 && {show}"),
        ("--shell", "--", f"{patch} && {show}"),
        ("--", "python", "upgrade.py"),
    ):
        assert project.ok(*run, *command).stdout == b"2\n"
        later = project.ok(*run, *SHOW)
        assert (later.stdout, "installing" in later.stderr) == (b"1\n", False)
    project.gpubus(*run, "--", "python", "hidden.py")  # Refused, or as root noticed afterwards.
    assert project.ok(*run, *SHOW).stdout == b"1\n"


def write_editable_project(folder, name):
    """The project brings its own build backend, so that pip needs no index for setuptools."""
    (folder / "src").mkdir(parents=True)
    (folder / "src/mine.py").write_text(f"NAME = {name!r}")
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(
        "import shutil\n"
        "def build_wheel(folder, *_, **__):\n"
        "    shutil.copy('mine-1-py3-none-any.whl', folder)\n"
        "    return 'mine-1-py3-none-any.whl'\n"
        "build_editable = build_wheel\n"
    )
    make_wheel(folder, 1, name="mine", files={"mine.pth": f"{folder}/src"})
