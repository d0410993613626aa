"""`gpubus notebook`, with a real JupyterLab."""

import json
import os
import shutil
import signal
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import jupyterlab
import pytest
from playwright.sync_api import expect, sync_playwright

from support import notebooks
from support.five_machines import five_machines
from support.machines import finish
from support.notebooks import Jupyter, notebook_with
from support.waiting import until
from support.wheels import make_wheel

pytestmark = pytest.mark.system
expect.set_options(timeout=90_000)

QUIET_CHROMIUM = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def hear_all():
    """A shell has its background commands ignore some signals, and so does nohup."""
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


class Notebook:
    """A command that stays with a notebook."""

    def __init__(self, machine, messages, *arguments):
        self._messages = messages
        with open(messages, "wb") as stderr:
            self.process = machine.spawn(*map(str, arguments), stderr=stderr, preexec_fn=hear_all)

    def wait_for_link(self):
        self.link = self.process.stdout.readline().decode()
        assert self.link, self.said()
        self.jupyter = Jupyter(self.link)
        self.job_id = int(self.said().rpartition(" is on ")[0].split()[-1])

    def said(self):
        return self._messages.read_text()

    def exit_code(self):
        code = self.process.wait()
        assert self.process.stdout.read() == b"" and "Traceback" not in self.said()
        return code


@pytest.fixture
def open_notebook(tmp_path_factory):
    def start(machine, *options, command="notebook"):
        messages = tmp_path_factory.mktemp("notebook") / "stderr"
        notebook = Notebook(machine, messages, command, *options)
        stack.enter_context(notebook.process)
        stack.callback(notebook.process.kill)
        notebook.wait_for_link()
        return notebook

    with ExitStack() as stack:
        yield start


def holds(path, text):
    with suppress(FileNotFoundError):
        return text in path.read_text()
    return False


def browser_on(machine, playwright, folder):
    """Return a Chromium that has only that machine's network."""
    script = folder / "chromium"
    chromium = shutil.which("chromium")
    script.write_text(f'#!/bin/sh\nexec nsenter --target={machine.pid} --net {chromium} "$@"\n')
    script.chmod(0o755)
    return playwright.chromium.launch(executable_path=script, args=QUIET_CHROMIUM)


def run_last_cell(page, code):
    """Run the code in the notebook's last cell, and return that cell's output."""
    expect(page.get_by_role("button", name="Python 3 (ipykernel) | Idle")).to_be_visible()
    cell = page.locator(".jp-CodeCell").nth(page.locator(".jp-CodeCell").count() - 1)
    cell.locator(".cm-content").fill(code)
    page.keyboard.press("Shift+Enter")
    return cell.locator(".jp-OutputArea-output")


def test_a_browser_with_no_route_to_the_host_keeps_its_kernel_through_a_restart(tmp_path):
    with five_machines() as lab, sync_playwright() as playwright:
        ada = lab.ada
        ada.write("work.ipynb", json.dumps(notebook_with("")))
        ada.submit_recording("neighbour", "--host", "gpu1")
        command = ada.start("notebook", "--host", "gpu1")
        link = command.stdout.readline().strip()
        assert link, finish(command).stderr
        page, addresses = browser_on(lab.laptop, playwright, tmp_path).new_page(), set()
        page.on("request", lambda request: addresses.add(request.url.partition("/lab")[0]))

        page.goto(link)
        page.locator(".jp-DirListing-item", has_text="work.ipynb").dblclick()
        code = "import os; kept = 41; print('GPU', *map(os.getenv, ['GPUBUS_GPUS', 'GPUBUS_HOST']))"
        expect(run_last_cell(page, code)).to_have_text("GPU 1 gpu1")
        page.keyboard.press("Control+s")
        until(lambda: holds(ada.work / "work.ipynb", "GPU 1 gpu1"))

        for account in (lab.admin, lab.gpu1.root):
            account.ok("restart")
        page.goto(link)
        expect(run_last_cell(page, "print('still', kept + 1)")).to_have_text("still 42")
        page.screenshot(path=tmp_path / "notebook.png")
        page.keyboard.press("Control+s")
        expect(page.locator(".jp-mod-dirty")).to_have_count(0)
        page.get_by_role("menuitem", name="File").click()
        page.get_by_role("menuitem", name="Shut Down", exact=True).click()
        page.get_by_role("button", name="Shut Down").click()

        result = finish(command)
        assert (result.returncode, result.stdout) == (0, ""), result.stderr
        assert holds(ada.work / "work.ipynb", "still 42")
        assert sorted(os.listdir(ada.work)) == [".gpubus.earlier", "job.sh", "work.ipynb"]
        remote = [each for each in addresses if each.startswith("http")]
        assert all(each.startswith(link.partition("/lab")[0]) for each in remote)


def test_a_notebook_outlives_its_terminal_and_a_slip_of_the_finger(shared, open_notebook):
    first = open_notebook(shared, "--outputs", "*.pt")
    first.jupyter.run("kept = 7; open('model.pt', 'w').close(); open('junk', 'w').close()")
    first.jupyter.save("last-minute.ipynb", "saved as the lid closed")
    first.process.send_signal(signal.SIGHUP)

    assert first.exit_code() == 128 + signal.SIGHUP
    assert f"Reconnect with: gpubus notebook --job {first.job_id}" in first.said()
    assert holds(shared.work / "last-minute.ipynb", "saved as the lid closed")

    attached = open_notebook(shared, first.job_id, command="attach")
    attached.process.send_signal(signal.SIGQUIT)
    assert attached.exit_code() == 128 + signal.SIGQUIT

    second = open_notebook(shared, "--job", first.job_id)
    assert second.link == attached.link == first.link
    second.process.send_signal(signal.SIGINT)
    until(lambda: f"job {first.job_id} goes on" in second.said())
    assert second.jupyter.run("print(kept)") == "7\n"

    second.process.send_signal(signal.SIGINT)
    until(lambda: second.said().count("Ctrl-C again") == 2)
    second.process.send_signal(signal.SIGINT)
    assert second.exit_code() == 128 + signal.SIGINT
    assert shared.show(first.job_id)["state"] == "cancelled"
    assert sorted(os.listdir(shared.work)) == ["last-minute.ipynb", "model.pt"]


def test_two_notebooks_share_a_host_and_each_token_stays_secret(shared, open_notebook):
    (shared.work / "secrets.py").write_text("raise SystemExit('this hides the standard module')")
    (shared.work / "settings").mkdir()
    (shared.work / "settings/jupyter_server_config.py").write_text("c.IdentityProvider.token = ''")
    careless = ("--env", f"JUPYTER_CONFIG_DIR={shared.work}/settings")
    first, second = open_notebook(shared, *careless), open_notebook(shared)

    where = "import os; print(os.environ['GPUBUS_JOB_ID'], os.getcwd())"
    for each in (first, second):
        assert each.jupyter.run(where) == f"{each.job_id} {shared.work}\n"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        Jupyter(first.link.replace(first.jupyter.token, second.jupyter.token)).ask("GET", "kernels")
    with pytest.raises(urllib.error.HTTPError, match="404"):  # Jupyter logs such an address.
        urllib.request.urlopen(first.link.strip().replace("/lab", "/missing"))

    public = [first.said(), shared.log_text(), json.dumps(shared.show(first.job_id))]
    public += (
        shared.ok("logs", first.job_id).stdout.decode(),
        shared.ok("logs", first.job_id).stderr,
    )
    public += [first.jupyter.run("!ps -eww -o args; env")]
    assert not any(first.jupyter.token in text for text in public)


def test_an_idle_notebook_is_warned_and_then_ends_with_its_files_fetched(shared, open_notebook):
    notebook = open_notebook(shared, "--snapshot", "--idle-limit", "8s")
    notebook.jupyter.save("idle.ipynb", "# Soon forgotten")

    assert notebook.exit_code() != 0
    assert "it also ends once its GPU has been idle for 8s" in notebook.said()
    assert f"warning: job {notebook.job_id}: its GPU has been idle" in notebook.said()
    assert f"job {notebook.job_id} failed: reached its idle limit of 8s" in notebook.said()
    assert holds(shared.work / "idle.ipynb", "Soon forgotten")


def test_an_environment_without_jupyter_gets_it_and_stays_as_it_was(shared, open_notebook):
    (shared.work / "wheels").mkdir()
    for version in (1, 2):
        make_wheel(shared.work / "wheels", version)
    (shared.work / "r.txt").write_text("--no-index\n--find-links wheels\ntiny==1\n")
    options = ("--requirements", "r.txt")
    show = "import importlib.util as u, tiny; print(tiny.VERSION, u.find_spec('jupyterlab'))"

    first = open_notebook(shared, *options)
    first.jupyter.run("%pip install --no-index --find-links wheels tiny==2")
    shared.ok("prune")  # It spares what a running notebook uses.
    second = open_notebook(shared, *options)

    assert "installing jupyterlab" in first.said() and "installing" not in second.said()
    assert (first.jupyter.run(show), second.jupyter.run(show)) == ("2 None\n", "1 None\n")
    job = shared.gpubus("run", *options, "--", "python", "-c", "import ipykernel")
    assert "No module named 'ipykernel'" in job.stderr


def test_an_environment_with_jupyter_needs_neither_pip_nor_an_index(shared, open_notebook):
    packages = shared.work / "packages"
    packages.mkdir()
    for each in Path(jupyterlab.__file__).parents[1].iterdir():
        if not each.name.startswith("pip"):
            (packages / each.name).symlink_to(each)
    setup = "python -m venv --without-pip bare && . bare/bin/activate"
    variables = ("--env", f"PYTHONPATH={packages}", "--env", "PIP_NO_INDEX=1")

    notebook = open_notebook(shared, "--setup", setup, *variables)

    assert notebook.jupyter.run("print(6 * 7)") == "42\n"
    assert "this notebook has no pip" in notebook.said()


def test_under_a_runner_only_the_owner_gets_the_link_and_pip_changes_no_other_job(site):
    server = site.add_machine("server")
    carol, alice = server.add_account("carol"), server.add_account("alice")
    carol.ok("up", "--emulate-gpus", 2)
    alice.ok("join", carol.invite("--user", "alice"))
    make_wheel(alice.work, 1)
    command = alice.start("notebook", "--env", "PIP_USER=1")  # As a conda or pixi job has it.
    link = command.stdout.readline()
    assert link, finish(command).stderr
    alice.write("client.py", Path(notebooks.__file__).read_text())
    code = "!pip install -q --no-index --find-links . tiny\nimport tiny\n!id -un"

    assert alice.run(server.python, "client.py", link, code).stdout.split()[-1] == "alice"
    find = "import importlib.util as u; print(u.find_spec('tiny'))"
    assert alice.ok("run", "--", "python", "-c", find) == "None\n"
    refusal = carol.gpubus("notebook", "--job", 1)
    assert (refusal.returncode, refusal.stdout) == (2, "") and "only its owner" in refusal.stderr
