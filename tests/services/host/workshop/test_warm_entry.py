"""The workshop runs a warm job's activation scripts, so that its template has their variables."""

import asyncio
import subprocess

import pytest

from gpubus.model.errors import GpubusError
from gpubus.services.host.keeper.protocol import LaunchSpec
from gpubus.services.host.workshop.launch import warm_entry
from gpubus.services.host.workshop.launch.packages.plan import Plan
from gpubus.services.host.workshop.processes import warm
from support.waiting import alive, until


class Children(list[subprocess.Popen]):
    """Stands in for `ChildProcesses`, which would make the test's process a subreaper."""

    add = list.append


def entered(folder, *, finish="", enter=""):
    launch = LaunchSpec(
        folder=str(folder),
        job_id=1,
        argv=[b"/bin/true"],
        env={b"PATH": bytes(folder) + b"/pixi:/usr/bin:/bin", b"GONE": b"1"},
        cwd=bytes(folder),
        umask=0o22,
        time_s=None,
        grace_s=1.0,
        log_limit_bytes=2**20,
    )
    empty = dict.fromkeys(Plan._fields)
    plan = Plan(**empty)._replace(finish=finish, enter=enter)
    return asyncio.run(warm_entry.enter(launch, plan, Children()))


def test_the_template_has_what_activation_sets_for_imports_and_the_fork_has_the_rest(tmp_path):
    script = "echo chatter; export MKL_INTERFACE_LAYER=GNU DATA=$PWD; unset GONE\n"
    launch = entered(tmp_path, enter=script)
    recipe = warm.recipe_for(launch)
    assert dict(recipe.env) == {b"MKL_INTERFACE_LAYER": b"GNU", b"PATH": b"/usr/bin:/bin"}
    of_fork = recipe.without_own_variables(launch).env
    assert of_fork.keys() == {b"DATA", b"PATH", b"PWD"} and of_fork[b"DATA"] == bytes(tmp_path)
    assert launch.why_cold is None


def test_a_script_that_fails_or_leaves_a_process_is_left_to_a_cold_jobs_own_shell(tmp_path):
    for script in ("exit 1\n", "sleep 600 & echo $! >pid\n"):
        launch = entered(tmp_path, enter=script)
        assert "activation scripts" in launch.why_cold and script.encode() in launch.argv[2]
    until(lambda: not alive(int((tmp_path / "pid").read_text())))


def test_a_project_that_cannot_be_added_fails_the_job_with_the_scripts_last_line(tmp_path):
    with pytest.raises(GpubusError, match="could not be installed: no room"):
        entered(tmp_path, finish="echo no room; exit 1\n")
