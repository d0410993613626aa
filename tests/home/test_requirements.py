"""What submit makes of pip's files and uv's. Nothing is installed here."""

import os
import subprocess

import pytest
import uv

from gpubus.api.snapshot.local_projects import check_projects
from gpubus.api.submit.batch import describe_jobs
from gpubus.home.requirements.kinds import read_requirements
from gpubus.home.requirements.uv_projects import Selection, UvProject
from gpubus.model.errors import InputError
from support.projects import write_files
from support.wheels import make_wheel

PROJECT = '[project]\nname = "mine"\nversion = "1"\n'


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(files, env=None):
        write_files(tmp_path, files)
        return read_requirements(next(iter(files)), str(tmp_path), env or {})

    return read


@pytest.mark.parametrize(
    "line",
    [
        "numpy",
        "Foo.Bar_baz[a, b] >= 1.0, <2 ; python_version < '3.13'",
        "torch==2.1.0+cu118",
        "old (>=1.0.*)",
        "pytz>dev",
        "tiny==1 --hash=sha256:00",
        "name @ git+https://example.org/a.git@v1#subdirectory=b",
        "-e git+https://example.org/a.git#egg=a",
        "https://example.org/a-1-py3-none-any.whl",
        "/on/the/host/a-1-py3-none-any.whl",
        "a==${NOT_SET_HERE}",
    ],
)
def test_a_line_that_some_pip_takes_is_passed_on_as_it_is(read, line):
    assert read({"r.txt": f"# A comment.\n{line}  # Another.\n"}).lines == [line]


@pytest.mark.parametrize(
    ("line", "folder", "is_editable", "extras"),
    [
        ("-e .", "", True, ()),
        ("--editable=.[dev,gpu]", "", True, ("dev", "gpu")),
        ('-e ".[dev]"', "", True, ("dev",)),
        ("-e . ; sys_platform == 'linux'", "", True, ()),
        ("-e file:.#egg=mine", "", True, ()),
        (".", "", False, ()),
        ("./libs/x[a]", "/libs/x", False, ("a",)),
        ("-e libs/x", "/libs/x", True, ()),
        ("x[a] @ file:libs/x", "/libs/x", False, ("a",)),
    ],
)
def test_a_line_that_names_a_folder_is_a_project(read, tmp_path, line, folder, is_editable, extras):
    found = read({"r.txt": f"six\n{line}", "pyproject.toml": PROJECT, "libs/x/setup.py": ""})
    (project,) = found.projects
    assert project.folder == f"{tmp_path}{folder}"
    assert (project.is_editable, project.extras, found.lines) == (is_editable, extras, ["six"])
    assert describe_jobs([["x"]], {"requirements": "r.txt"}).specs[0].requirements_kind == "uv"


def test_includes_constraints_and_options_are_sorted_out(read):
    files = {
        "r.txt": "-r a/b.txt\n--extra-index https://${WHO}@x/simple\n--pre\nsix \\\n  ==1",
        "a/b.txt": "-c c.txt\nidna\n-r ../r.txt",
        "a/c.txt": "idna<3",
    }
    found = read(files, {"WHO": "me"})
    assert (found.lines, found.constraints) == (["idna", "six   ==1"], ["idna<3"])
    assert found.options == [("extra-index-url", "https://me@x/simple"), ("pre", "")]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"r.txt": "six\n\nnumpy=1.2"}, "r.txt, line 3: 'numpy=1.2' is not a requirement"),
        ({"r.txt": "pip install six"}, "List only the packages"),
        ({"r.txt": "a \\\n ==1\n--no-deps"}, "line 3: option --no-deps not recognized"),
        ({"r.txt": "-r gone.txt"}, "line 1 includes gone.txt, and there is no such file"),
        ({"r.txt": "a @ file:///croot/a_16/work"}, "no such folder"),
        ({"poetry.lock": ""}, "poetry export"),
        ({"uv.lock": "version = 1"}, "has no pyproject.toml beside it"),
        ({"pyproject.toml": "[tool.ruff]"}, r"no \[project\] table"),
        ({"pyproject.toml": "[tool.ruff]", "setup.py": ""}, "the line `-e .`"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\nsix = "*"'}, "poetry export"),
        ({"pyproject.toml": "[project]\nname = mine"}, "not valid TOML.*line 2"),
        ({"pyproject.toml": PROJECT + 'dependencies = "six"'}, "line 4: .* must be a list"),
        ({"pyproject.toml": PROJECT + 'dependencies = [\n"a=1"]'}, "line 5: 'a=1' is not a req"),
        (
            {"pyproject.toml": PROJECT + 'requires-python = ">=3.12"', ".python-version": "3.11\n"},
            "asks for Python 3.11, and pyproject.toml, line 4 for >=3.12",
        ),
        ({"pyproject.toml": PROJECT, "uv.lock": "version = 1\n<<<<<<< HEAD\n"}, "line 2: a merge"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_way_out(read, files, words):
    with pytest.raises(InputError, match=words):
        read(files)


LOCKED = f"""{PROJECT}requires-python = ">=3.11"
dependencies = ["Tiny >=1.0, <3", "lib", "other; sys_platform == 'win32' or python_version > '3'"]
optional-dependencies = {{ gpu = ["tiny==2"], all = ["mine[gpu]"] }}
[dependency-groups]
dev = [{{ include-group = "lint" }}]
lint = ["other"]
[tool.uv]
no-index = true
find-links = ["."]
sources = {{ lib = {{ path = "lib", editable = true }} }}
"""


def test_a_lock_that_uv_wrote_is_taken_until_the_project_changes(read, tmp_path):
    write_files(tmp_path, {"pyproject.toml": LOCKED})
    write_files(tmp_path, {"lib/pyproject.toml": PROJECT.replace("mine", "lib")})
    make_wheel(tmp_path, 2)
    make_wheel(tmp_path, 1, name="other")
    subprocess.run([uv.find_uv_bin(), "lock", "--quiet", "--no-cache"], check=True)
    found = read({"pyproject.toml": LOCKED + "[tool.ruff]"})
    assert list(map(os.path.relpath, found.files)) == [
        *("pyproject.toml", "lib/pyproject.toml", "uv.lock")
    ]
    for old, new, words in (
        ("<3", "<2", "asks for Tiny<2,>=1.0, and the lock was made without"),
        ('"lib", ', '"lib", "new", ', "asks for new"),
        ('"lib", "other', '"other', "no longer asks for lib"),
        ('lint = ["other"]', 'lint = ["other", "tiny"]', "asks for tiny"),
        ("lint = [", 'docs = ["tiny"]\nlint = [', "has the dependency group docs"),
        ('version = "1"', 'version = "2"', "has version 2"),
    ):
        with pytest.raises(InputError, match=f"uv.lock is out of date: pyproject.toml {words}"):
            read({"pyproject.toml": LOCKED.replace(old, new, 1)})


def test_only_the_members_that_uv_would_install_are_projects(tmp_path):
    root = PROJECT + (
        'dependencies = ["a"]\noptional-dependencies = { more = ["c"] }\n'
        '[tool.uv.workspace]\nmembers = ["p/*"]\n[tool.uv.sources]\n'
    )
    root += "".join(f"{name} = {{ workspace = true }}\n" for name in "abc")
    members = {f"p/{name}/pyproject.toml": PROJECT.replace("mine", name) for name in "abcd"}
    members["p/a/pyproject.toml"] += 'dependencies = ["b"]'
    write_files(tmp_path, {"pyproject.toml": root, **members})
    project = UvProject("pyproject.toml", str(tmp_path))
    assert sorted(project.projects(Selection())) == ["a", "b"]
    assert sorted(project.projects(Selection(extras={"more"}))) == ["a", "b", "c"]
    assert UvProject("p/a/pyproject.toml", str(tmp_path)).root.folder == str(tmp_path)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-e ../lib", "the folder ../lib, which is outside the snapshot.\n.*--root ..$"),
        ("-e {top}/job", "by its full path"),
        ("./ignored", "the snapshot leaves out.\n.*--include ignored"),
    ],
)
def test_a_project_that_the_snapshot_would_not_bring_is_refused(tmp_path, line, words):
    folders = ("lib", "job", "job/ignored")
    write_files(tmp_path, {f"{folder}/setup.py": "" for folder in folders})
    write_files(tmp_path, {"job/r.txt": line.format(top=tmp_path)})
    job = str(tmp_path / "job")
    with pytest.raises(InputError, match=words):
        check_projects(read_requirements("r.txt", job, {}), job, job, {b"setup.py"})


@pytest.mark.parametrize("file", ["pyproject.toml", "pixi.toml"])
def test_a_wheel_outside_the_snapshot_is_left_to_the_host_only_if_its_path_is_full(tmp_path, file):
    make_wheel(tmp_path, 1)
    (wheel,) = tmp_path.glob("*.whl")
    job = tmp_path / "job"

    def check(path):
        source = f'tiny = {{ path = "{path}" }}\n'
        for_uv = f'dependencies = ["tiny"]\n[build-system]\n[tool.uv.sources]\n{source}'
        for_pixi = '[workspace]\nchannels = []\nplatforms = ["linux-64"]\n[pypi-dependencies]\n'
        for_pixi += f'mine = {{ path = "." }}\n{source}'
        write_files(job, {"pyproject.toml": PROJECT + for_uv, "pixi.toml": for_pixi})
        needed = read_requirements(file, str(job), {})
        check_projects(needed, str(job), str(job), {b"pyproject.toml"})

    check(wheel)
    with pytest.raises(InputError, match=f"needs ../{wheel.name}, which is outside the snapshot"):
        check(f"../{wheel.name}")
