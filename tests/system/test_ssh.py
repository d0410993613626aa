"""Real ssh, scp and rsync reach a job from a laptop that has no route to the job's host."""

import os
import shlex
import subprocess

import pytest

from support.five_machines import five_machines
from support.machines import finish
from support.waiting import alive, until

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

# As VS Code does: start a server that outlives its session, on a port of the kernel's choice.
START_A_SERVER = """\
nohup python3 -u -m http.server --bind 127.0.0.1 0 >server.log 2>&1 &
until grep -q port server.log; do sleep 0.05; done
sed -n 's/.* port \\([0-9]*\\) .*/\\1/p' server.log
"""
DOWNLOAD = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode(), end='')"


@pytest.fixture(scope="module")
def lab():
    with five_machines() as lab:
        yield lab


def target(user, *options):
    """Start a job, add it to the user's ssh config, and return its id."""
    job_id = user.submit(*options, "--env", "WORD=secret", "--", "sleep", 600)
    user.sh("mkdir -p ~/.ssh")
    user.write("entry", user.ok("ssh-config", job_id))
    user.sh("cat entry >>~/.ssh/config")
    until(lambda: user.show(job_id)["state"] == "running")
    return job_id


@pytest.mark.parametrize("host", ["gpu1", "gpu2"])
def test_ssh_works_in_the_jobs_folder_with_its_variables_and_opens_no_port(lab, host):
    ada, machine = lab.ada, getattr(lab, host)
    job_id = target(ada, "--host", host)
    line = "echo $WORD $GPUBUS_JOB_ID $GPUBUS_GPUS; ls job.sh; ss -Hltn; echo oh >&2; exit 3"
    listeners = machine.sh("ss -Hltn")
    result = ada.run("ssh", f"gpubus-{job_id}", line)
    assert (result.returncode, result.stderr) == (3, "oh\n")
    assert result.stdout == f"secret {job_id} 0\njob.sh\n{listeners}"
    on_a_terminal = ada.sh(f"echo 'tty; exit' | TERM=vt100 ssh -tt gpubus-{job_id} 2>&1")
    assert "/dev/pts/" in on_a_terminal
    ada.ok("cancel", job_id)


def test_rsync_and_scp_copy_files_both_ways(lab):
    ada = lab.ada
    job_id = target(ada)
    ada.sh("mkdir ../up && head -c 20000000 /dev/urandom >../up/weights && echo a >'../up/b c'")
    ada.sh(f"rsync -a ../up/ gpubus-{job_id}:there/ && rsync -a gpubus-{job_id}:there/ ../down/")
    ada.sh("diff -r ../up ../down")
    ada.sh(f"scp -q gpubus-{job_id}:there/weights ../copy && cmp ../copy ../up/weights")
    ada.ok("cancel", job_id)


def test_a_forward_leads_to_the_jobs_own_server_and_to_no_neighbours(lab):
    ada = lab.ada
    job_id, neighbour = target(ada, "--host", "gpu2"), target(ada, "--host", "gpu2")
    port = int(ada.sh(f"printf %s {shlex.quote(START_A_SERVER)} | ssh -T gpubus-{job_id} sh"))

    tunnel = ada.spawn("ssh", "-N", "-L", f"8080:localhost:{port}", f"gpubus-{job_id}")
    until(lambda: ":8080" in ada.sh("ss -Hltn"))
    download = f"python3 -c {shlex.quote(DOWNLOAD)} http://localhost:8080/job.sh"
    assert ada.sh(download) == ada.sh("cat job.sh")
    lab.admin.ok("restart")
    assert ada.sh(download) == ada.sh("cat job.sh")

    for name, address in ((neighbour, f"localhost:{port}"), (job_id, f"gpu1:{port}")):
        refused = ada.run("ssh", "-W", address, f"gpubus-{name}")
        assert refused.returncode == 255 and "open failed" in refused.stderr

    ada.ok("cancel", job_id, neighbour)
    ended = finish(tunnel)
    assert ended.returncode == 255 and f"job {job_id} has ended" in ended.stderr


def test_only_the_owners_key_opens_it_and_revoking_the_owner_closes_it(lab):
    bob = lab.laptop.add_account("bob")
    bob.ok("join", lab.admin.invite("--user", "bob"))
    job_id = target(bob)
    assert "only its owner" in lab.ada.refused("ssh-config", job_id)
    assert "only its owner" in lab.ada.refused("ssh-proxy", job_id)
    no_key = bob.run("ssh", "-oPubkeyAuthentication=no", f"gpubus-{job_id}", "true")
    assert no_key.returncode == 255 and "Permission denied (publickey)" in no_key.stderr

    session = bob.spawn("ssh", f"gpubus-{job_id}", "echo in; sleep 600")
    assert session.stdout.readline() == "in\n"
    lab.admin.ok("revoke", "bob")
    assert finish(session).returncode == 255


def test_a_home_with_an_odd_name_works_and_a_killed_ssh_ends_its_command(blank, tmp_path):
    home = tmp_path / "a 100%h \"home\" 'of' $mine"
    home.symlink_to(blank.env["GPUBUS_HOME"])
    blank.up("--emulate-gpus", 1)
    job_id = blank.submit("--", "sleep", 600)
    until(lambda: blank.show(job_id)["state"] == "running")
    entry = blank.ok("ssh-config", job_id, env={"GPUBUS_HOME": str(home)}).stdout
    (tmp_path / "config").write_bytes(entry)
    env = {name: value for name, value in os.environ.items() if name != "GPUBUS_HOME"}
    command = ["ssh", "-F", tmp_path / "config", f"gpubus-{job_id}", "echo $$; exec sleep 600"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as ssh:
        pid = int(ssh.stdout.readline())
        ssh.kill()
    until(lambda: not alive(pid))
    assert blank.show(job_id)["state"] == "running"
