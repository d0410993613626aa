"""A host finds conda, pixi and the container runtimes where people install them."""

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
