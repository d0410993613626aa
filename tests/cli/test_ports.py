"""`--port` and `gpubus forward`, on real clusters."""

import os
import signal
import socket

import pytest

from gpubus.api.submit.batch import describe_job
from gpubus.messages.specs import PortMapping
from gpubus.model.errors import InputError
from support.ports import connect, free_port, greeting, local_port_in, receive, server
from support.waiting import until


def until_listening(cluster, job_id):
    until(lambda: b"listening" in cluster.gpubus("logs", job_id).stdout)


def test_run_opens_a_free_port_on_both_loopbacks_and_ends_with_the_job(shared):
    local = free_port()
    with shared.spawn("run", "--port", f"{local}:0", *server("{port}")) as run:
        assert local_port_in(run.stderr) == local
        with connect(local, "::1") as connection:
            job_id, *_ = greeting(connection)
            data = os.urandom(100_000)
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert receive(connection, len(data) + 1) == data
        with pytest.raises(ConnectionRefusedError):
            connect(local, "127.0.0.2")
        with connect(local) as connection:
            greeting(connection)
            connection.sendall(b"exit 3")
        assert run.wait() == 3
    (port,) = shared.show(job_id)["ports"]
    assert port not in (0, local)


def test_a_job_on_this_machine_gets_its_port_and_a_second_job_is_told_who_has_it(shared):
    port = free_port()
    with shared.spawn("run", "--port", str(port), *server(port)) as run:
        assert local_port_in(run.stderr) == port
        assert run.stdout.readline() == b"listening\n"
        with connect(port) as connection:
            job_id, *_ = greeting(connection)
            second = shared.gpubus("run", "--port", port, *server(port))
            assert second.returncode == 1
            assert f"port {port} of box is in use by job {job_id}. For a free" in second.stderr
            connection.sendall(b"exit 0")
            assert run.wait() == 0


def test_a_port_is_reserved_before_its_job_listens_and_until_its_job_ends(shared, client):
    port = free_port()
    first = shared.blocker("first", "--port", port)
    assert "is in use by job" in client.submit(["true"], port=port).wait().reason
    shared.release("first")
    assert shared.wait(first)["ports"] == [port]
    again = client.submit(f'test "$GPUBUS_PORT" = {port}', shell=True, port=[port]).wait()
    assert again.state == "succeeded"


@pytest.mark.system
def test_a_busy_local_port_is_refused_before_anything_is_submitted(shared):
    before = shared.json("jobs", "--all")
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as other:
        busy = other.getsockname()[1]
        result = shared.gpubus("run", "--port", f"{busy}:0", "--", "true")
    assert result.returncode == 1 and f"port {busy} of this machine is in use" in result.stderr
    assert shared.json("jobs", "--all") == before


@pytest.mark.system
def test_forward_never_leads_to_a_neighbour_and_leaves_the_job_running(shared):
    port = free_port()
    until_listening(shared, shared.submit(*server(port)))
    mine = shared.blocker("mine")
    with shared.spawn("forward", str(mine), str(port)) as forward:
        local = local_port_in(forward.stdout)
        with pytest.raises(ConnectionResetError), connect(local) as connection:
            connection.recv(1)
        assert b"belongs to another program" in forward.stderr.readline()
        forward.send_signal(signal.SIGINT)
    assert local != port and shared.show(mine)["state"] == "running"


@pytest.mark.system
def test_forward_waits_for_a_queued_job_follows_its_retry_and_ends_with_it(shared):
    blocker = shared.blocker("first")
    job_id = shared.submit("--after", blocker, "--retries", 1, "--port", 0, *server("{port}"))
    with shared.spawn("forward", str(job_id)) as forward:
        local = local_port_in(forward.stdout)
        with connect(local) as early:
            shared.release("first")
            assert greeting(early) == [str(job_id), "1", "-"]
            early.sendall(b"exit 1")
            assert early.recv(1) == b""
        with connect(local) as connection:
            assert greeting(connection) == [str(job_id), "2", "-"]
            connection.sendall(b"exit 0")
        assert forward.wait() == 0
    assert "has ended" in shared.gpubus("forward", job_id).stderr


@pytest.mark.system
def test_forward_leads_to_a_gangs_rank_0_unless_it_is_given_another(shared):
    job_id = shared.submit("--ranks", 2, "--port", 0, *server("{port}"))
    for flags, rank in (((), "0"), (("--rank", "1"), "1")):
        with shared.spawn("forward", str(job_id), *flags) as forward:
            with connect(local_port_in(forward.stdout)) as connection:
                assert greeting(connection) == [str(job_id), "1", rank]
            forward.terminate()
    assert "ranks 0 to 1" in shared.gpubus("forward", job_id, "--rank", 2).stderr


@pytest.mark.system
def test_a_port_stays_reserved_and_forwarded_through_a_restart(cluster):
    port = free_port()
    job_id = cluster.submit("--port", port, "--port", 0, *server("{port}"))
    with cluster.spawn("forward", str(job_id), "0") as forward:
        local = local_port_in(forward.stdout)
        with connect(local) as before:
            greeting(before)
            cluster.ok("restart")
            with pytest.raises(ConnectionResetError):
                before.recv(1)
        with connect(local) as after:
            assert greeting(after)[0] == str(job_id)
        forward.terminate()
    assert f"in use by job {job_id}" in cluster.gpubus("run", "--port", port, "--", "true").stderr


@pytest.mark.parametrize("value", ["", "http", "-1", 65536, "1:2:3", "6006:", 1.5, True, "٣"])
def test_what_is_not_a_port_is_refused(value):
    with pytest.raises(InputError, match="is not a port"):
        describe_job(["true"], {"port": value})


def test_a_project_can_declare_ports_and_likely_mistakes_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".gpubus.toml").write_text('port = [6006, "18888:8888"]')
    batch = describe_job(["serve", "{port}"], {}, array="1-2")
    assert batch.specs[1].ports == (PortMapping(port=6006), PortMapping(port=8888, local=18888))
    assert "all these jobs want port 6006" in batch.warnings[0]
    assert "give --port 6006:0" in batch.warnings[1]
    assert not describe_job(["serve", "{port}", "{a}"], {"port": 0}, grid={"a": [1, 2]}).warnings
    with pytest.raises(InputError, match="the local port 6006 is given twice"):
        describe_job(["true"], {"port": [6006, "6006:0"]})
