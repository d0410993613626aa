"""What `gpubus notebook` does short of a real JupyterLab, which the system tests start."""

import signal
import socket

import pytest

from support.waiting import until


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--job 1 --gpus 0", "--gpus is for a new notebook"),
        ("--port 0", "use --local-port"),
        ("--local-port 70000", "up to 65535"),
        ("--job {plain}", "is not a notebook"),
    ],
)
def test_a_mistake_is_refused_with_its_reason(shared, line, words):
    plain = shared.submit("--", "true") if "{plain}" in line else None
    result = shared.gpubus("notebook", *line.format(plain=plain).split())
    assert (result.returncode, result.stdout) == (2, b"") and words in result.stderr


def test_no_job_is_queued_if_the_links_port_is_taken(shared):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = shared.gpubus("notebook", "--local-port", server.getsockname()[1])
    assert result.returncode == 1 and "is in use" in result.stderr
    assert shared.json("jobs") == []


def test_one_ctrl_c_cancels_a_notebook_that_is_still_queued(shared):
    shared.blocker("all", "--gpus", "4")
    with shared.spawn("notebook") as command:
        job = until(lambda: shared.json("jobs")[1:])[0]
        command.send_signal(signal.SIGINT)
        assert (command.communicate()[0], command.returncode) == (b"", 128 + signal.SIGINT)
    assert shared.show(job["id"])["state"] == "cancelled"


def test_a_host_that_has_no_jupyterlab_and_no_index_says_what_to_do(shared):
    setup = "python -m venv --without-pip bare && . bare/bin/activate"
    result = shared.gpubus("notebook", "--setup", setup, env={"PIP_NO_INDEX": "1"})
    assert (result.returncode, result.stdout) == (1, b"")
    assert result.stderr.count("Add jupyterlab to the job's environment") == 1
    (cache,) = shared.home.state.glob("**/envs/*/jupyter")
    assert list(cache.glob("*/*")) == []
    shared.ok("prune")
    assert not cache.exists()
