"""conda's files, as labs keep them and as they get them wrong."""

import pytest

from gpubus.home.requirements.conda_files import read_conda_file
from gpubus.home.requirements.kinds import kind_of, read_requirements
from gpubus.model.errors import InputError
from support.projects import write_files, write_project

EXPORTED = """\
name: lab  # Größe
channels:
- https://${TOKEN}@example.org/private
- conda-forge
dependencies:
- python=3.10.4=h12_0
- conda-forge::numpy >=1.2, <2
- sel(linux): nccl
- sel(osx): appnope
-
- pip:
  - -r more.txt
  - -e ..
variables:
  VERSION: 3.10
  FLAG: no
prefix: /Users/ada/envs/lab
"""
ADDRESS = "https://conda.anaconda.org/conda-forge/linux-64/jq-1.8-h1_0.conda#0a1b"


def read(folder, text, name="environment.yml"):
    (folder / name).write_text(text)
    assert kind_of(str(folder / name)) == "conda"
    return read_conda_file(name, str(folder), {})


@pytest.mark.parametrize(
    "saved",
    [
        EXPORTED.encode(),
        EXPORTED.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        EXPORTED.replace("\n", "\r\n").encode("utf-8-sig"),
        EXPORTED.replace("\n", "\r\n").encode("utf-16"),  # As PowerShell's > writes it.
        f"---\n{EXPORTED}".encode("cp1252"),
    ],
)
def test_a_file_is_read_alike_however_it_was_saved(tmp_path, saved):
    write_project(tmp_path, "mine")
    write_files(tmp_path, {"envs/more.txt": "rich"})
    (tmp_path / "envs/gpu.YAML").write_bytes(saved)
    file = read_conda_file("envs/gpu.YAML", str(tmp_path), {"TOKEN": "secret"})
    assert file.channels == ["https://secret@example.org/private", "conda-forge"]
    assert file.packages == ["python=3.10.4=h12_0", "conda-forge::numpy >=1.2, <2", "nccl"]
    assert file.variables == {"VERSION": "3.10", "FLAG": "no"}
    found = read_requirements("envs/gpu.YAML", str(tmp_path), {})
    assert found.files == [f"{tmp_path}/envs/gpu.YAML", f"{tmp_path}/envs/more.txt"]
    assert (found.lines, [each.folder for each in found.projects]) == (["rich"], [str(tmp_path)])


def test_both_lists_of_conda_list_are_known_by_their_content(tmp_path):
    explicit = read(tmp_path, f"# platform: linux-64\n@EXPLICIT\n{ADDRESS}\n", "spec.txt")
    assert (explicit.is_explicit, explicit.packages) == (True, [ADDRESS])
    text = "# $ conda create --name <env> --file <this file>\njq=1.8=h1_0\nrich=13.0=pypi_0\n"
    exported = read(tmp_path, text, "requirements.txt")
    assert (exported.packages, exported.pip.lines) == (["jq=1.8=h1_0"], ["rich==13.0"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ": it has no `dependencies:`"),
        ("- numpy", ": it has no `dependencies:`"),
        ("dependencies:\n", ": it names no package"),
        ("metadata: {}\npackage: []", "conda-lock render"),
        ("dependencies:\n\t- numpy", "line 2: this is not valid YAML"),
        ("dependencies: [a]\n---\nname: b", "line 2: this is not valid YAML"),
        ("dependencies: [\x01]", "control characters"),
        ("dependencies: " + "[" * 30 + "]" * 30, "nested too deeply"),
        ("dependencies: numpy", "line 1: `dependencies:` must be a list"),
        ("dependencies: [[a]]", "line 1: this must be plain text"),
        ("dependencies: [a]\ndependencies: [b]", "line 2: this is a second"),
        ("channel: [a]\ndependencies: [b]", "Did you mean `channels:`"),
        ("dependencies: [a]\npip: [b]", "line 2: `pip:` is not a section"),
        ("dependencies:\n- numpy: 1.26", "line 2: `numpy:` is not a package"),
        ("dependencies:\n- pip\n  - rich", "line 2: the lines after `- pip` are indented"),
        ("dependencies:\n- pip:\n- -e .", "line 3: '-e .' is for pip"),
        ("dependencies:\n- pip:\n  - -r gone.txt", "line 3 includes gone.txt"),
        ("dependencies:\n- pip:\n  - numpy=1.26", "line 3: 'numpy=1.26' is not a requirement"),
        ("dependencies: [a]\nvariables:\n- A=1", "line 3: `variables:` must have lines"),
        ("dependencies: [a]\nvariables: {A B: 1}", "line 2: 'A B' is not the name"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_refused_with_the_place_and_the_way_out(tmp_path, text, message):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, text)
    assert str(refusal.value).startswith("environment.yml")
    assert message in str(refusal.value)


def test_a_list_for_another_system_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: this package is for osx-arm64"):
        read(tmp_path, f"@EXPLICIT\n{ADDRESS.replace('linux-64', 'osx-arm64')}", "spec.txt")
