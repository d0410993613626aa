"""A host finds conda, pixi and the container runtimes where people install them."""

from pathlib import Path

from gpubus.cluster.doctor import containers
from gpubus.messages.hosts import Gpu
from gpubus.services.host import podman_gpus, tools
from gpubus.services.host.tools import find_tools


def install(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o755)
    return str(path)


def test_a_tool_is_found_in_its_installers_folder_with_a_bare_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "/nowhere")
    pixi = install(tmp_path / ".pixi/bin/pixi")
    assert find_tools(None)["pixi"] == pixi


def test_the_setting_names_the_only_folders_and_the_fastest_conda_wins(tmp_path):
    install(tmp_path / "first/conda")
    mamba = install(tmp_path / "second/mamba")
    assert find_tools([str(tmp_path / "first"), str(tmp_path / "second")]) == {"conda": mamba}
    assert find_tools([]) == {}


def test_a_runtime_that_does_not_work_is_not_offered_and_the_doctor_says_why(blank, tmp_path):
    Path(install(tmp_path / "tools/podman")).write_text("#!/bin/sh\nexit 1\n")
    blank.configure(f'[[host]]\nname = "box"\ntool_folders = ["{tmp_path}/tools"]\n')

    (finding,) = containers.examine(blank.home)

    assert find_tools([str(tmp_path / "tools")]) == {}
    assert finding.verdict == "warn" and "podman --version` fails" in finding.detail


def test_podman_is_offered_for_gpus_only_once_each_has_a_cdi_device(tmp_path, monkeypatch):
    podman = install(tmp_path / "podman")
    monkeypatch.setattr(tools, "problem_with", lambda *_: None)
    monkeypatch.setattr(podman_gpus, "SPECIFICATION_FOLDERS", (tmp_path,))
    gpus = [Gpu(index=0, uuid="GPU-zero")]
    assert find_tools([str(tmp_path)], gpus) == {"podman-without-gpus": podman}
    assert find_tools([str(tmp_path)], [Gpu(index=0, emulated=True)]) == {"podman": podman}
    (tmp_path / "nvidia.yaml").write_text("kind: nvidia.com/gpu\ndevices:\n- name: GPU-zero\n")
    assert find_tools([str(tmp_path)], gpus) == {"podman": podman}
