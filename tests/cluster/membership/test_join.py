import json
import shutil
import socket

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from gpubus.cluster.membership.tokens import Token, parse_token
from gpubus.home.addresses import parse_address
from gpubus.model.errors import InputError
from support.waiting import alive, until
from support.wire import published_until

pytestmark = pytest.mark.system

TOKEN = Token(
    protocol=1,
    cluster="cluster!",
    role="host",
    name="box",
    vlan=10,
    endpoint="tcp://10.0.0.1:7400",
    bus_key=bytes(32),
    secret=b"s" * 32,
)


def test_a_token_survives_a_chat_window():
    text = TOKEN.text()
    wrapped = f' "{text[:60]}\r\n  {text[60:].upper()}"\n'
    assert parse_token(text) == parse_token(wrapped) == TOKEN


@given(st.integers(0, 150), st.text(max_size=3))
def test_a_damaged_token_is_refused_or_is_unchanged(at, insert):
    text = TOKEN.text()
    try:
        assert parse_token(text[:at] + insert + text[at + 1 :]) == TOKEN
    except InputError as error:
        assert "damaged" in str(error)


def test_a_token_of_another_protocol_names_both_versions():
    with pytest.raises(InputError, match=r"protocol 2, and this gpubus protocol 1"):
        parse_token(TOKEN._replace(protocol=2).text())


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.1.5", ("10.0.1.5", None)),
        (" TCP://Box1.lab:7400 ", ("box1.lab", 7400)),
        (":7400", ("0.0.0.0", 7400)),
        ("[fd00::1]:80", ("fd00::1", 80)),
        ("::1", ("::1", None)),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize("text", ["", "10.0.1", "a b", "a:0", "a:65535", "1.2.3.400", "a..b", "a*"])
def test_bad_addresses(text):
    with pytest.raises(InputError, match="not an address"):
        parse_address(text)


def test_a_token_works_once_and_the_secret_key_stays_at_home(lab):
    token = lab.start().invite("host", "box")
    box, late = lab.machine("box"), lab.machine("late")
    lab.invite("host", "box")
    joined = box.ok("join", token)
    assert "takes only jobs with --gpus 0" in joined.stderr
    assert [(h["name"], h["slots"]) for h in lab.head.json("hosts")] == [("box", 0)]

    assert "invited" not in {member["state"] for member in lab.head.json("members")}
    second = late.gpubus("join", token)
    assert (second.returncode, "used already" in second.stderr) == (1, True)
    assert not late.home.settings.exists()
    secret = json.loads(box.home.node_key("box").read_text())["secret"].encode()
    assert not any(secret in p.read_bytes() for p in lab.head.home.state.rglob("*") if p.is_file())
    assert "not one of its users" in box.gpubus("jobs").stderr


def test_a_failed_join_names_its_cause(lab):
    token, late = parse_token(lab.start().invite("user", "ann")), lab.machine("late")
    expired = lab.invite("user", "bob", "--expires", "1ms")
    withdrawn = lab.invite("user", "eve")
    lab.head.ok("revoke", "eve")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = token._replace(endpoint=f"tcp://127.0.0.1:{closed.getsockname()[1]}").text()
        impostor = token._replace(bus_key=b"k" * 32).text()
        causes = {
            expired: "has expired",
            withdrawn: "does not know this token",
            nobody: "the address is wrong",
            impostor: "is not the bus that the token is for",
        }
        for text, cause in causes.items():
            result = late.gpubus("join", text)
            assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    late.ok("join", token.text())


def test_bad_invitations_are_refused_with_the_way_out(module_lab):
    head, ann = module_lab.head, module_lab.machines["ann"]
    for arguments, words in {
        ("--host", "box"): "gpubus revoke box",
        ("--host", "ann"): "is taken",
        ("--host", "bus20"): "cannot be a member's name",
        ("--host", "new", "--vlan", "20"): "gpubus vlan add 20",
        ("--user", "new", "--account", "root"): "Name another account",
        ("--host", "new", "--account", "x"): "only with --user",
    }.items():
        result = head.gpubus("invite", *arguments)
        assert (result.returncode, result.stdout, words in result.stderr) == (2, b"", True), result
    for command in (("invite", "--user", "x"), ("revoke", "box"), ("drain", "box")):
        assert "only the admin may" in ann.gpubus(*command).stderr
    assert "for a cluster's head" in ann.gpubus("up", "--queue", "sjf").stderr
    assert "not an address of this machine" in head.gpubus("up", "--listen", "192.0.2.1").stderr


def test_a_revoked_user_is_cut_off_on_open_connections_and_their_jobs_end(lab, wire_to):
    lab.start().host("box")
    ann = lab.user("ann")
    job = ann.shell(lab.held("job"))
    (pid,) = lab.starts("job")
    follower = ann.spawn("logs", "-f", str(job))
    hers, admins = wire_to(ann).subscriber("vlan."), wire_to(lab.head).subscriber("vlan.")
    hers.recv_multipart()

    assert f"That ends 1 job ({job})" in lab.head.ok("revoke", "ann").stderr

    assert follower.wait() == 1 and b"revoked" in follower.communicate()[1]
    assert (lab.head.wait(job)["state"], alive(pid)) == ("cancelled", False)
    while hers.poll(0):
        hers.recv_multipart()
    beacons = iter(range(20))
    published_until(admins, lambda frame: next(beacons, None) is None)
    assert not hers.poll(0, zmq.POLLIN)
    assert "refused this key" in ann.gpubus("jobs").stderr
    ann.ok("join", lab.invite("user", "ann"))
    assert ann.show(job)["user"] == "ann"


def test_members_outlive_a_restart_and_a_new_listening_address(lab):
    lab.start().host("box")
    ann = lab.user("ann")
    assert "invite" not in lab.head.up("--listen", "127.0.0.2").stderr
    assert parse_token(lab.invite("user", "bob")).endpoint.startswith("tcp://127.0.0.2:")
    assert ann.ok("run", "--", "echo", "hi").stdout == b"hi\n"
    states = {m["name"]: m["state"] for m in ann.json("members") if m["role"] != "admin"}
    assert states == {"box": "joined", "ann": "joined", "bob": "invited"}


def test_drain_resume_and_forget(lab):
    box = lab.start('[scheduler]\nsilent_after = "1s"').host("box")
    head = lab.head
    running = head.shell(lab.held("job"))
    (pid,) = lab.starts("job")
    assert f"still runs 1 job ({running})" in head.ok("drain", "box").stderr
    waiting = head.submit("--", "true")
    assert head.show(waiting)["reason"] == "waiting for box, which is draining"
    head.ok("resume", "box")
    assert head.wait(waiting)["state"] == "succeeded"
    assert "still sending beacons" in head.gpubus("forget", "box").stderr

    box.stop_services()
    until(lambda: head.show(running)["state"] == "unknown")
    head.ok("forget", "box")
    assert (head.show(running)["state"], head.json("hosts"), alive(pid)) == ("lost", [], True)
    box.up()
    until(lambda: not alive(pid) and head.json("hosts")[0]["free_slots"] == 2)


def test_a_joined_host_goes_down_with_its_head_away(lab):
    box = lab.start().host("box")
    job = lab.head.shell(lab.held("job"))
    (pid,) = lab.starts("job")
    assert "Other machines go on with 1 job" in lab.head.ok("down").stderr
    assert "is running 1 job" in box.gpubus("down").stderr
    box.ok("down", "--cancel")
    assert not alive(pid)
    lab.head.up(), box.up()
    assert lab.head.wait(job)["state"] == "cancelled"


def test_a_copied_state_folder_is_refused_and_nothing_runs_twice(lab):
    box, copy = lab.start().host("box"), lab.machine("copy", machine_id="box")
    job = lab.head.shell(lab.held("job"))
    lab.starts("job")
    shutil.copytree(box.home.state, copy.home.state, ignore=shutil.ignore_patterns("run"))

    result = copy.gpubus("up")

    assert (result.returncode, "already serving as box" in result.stderr) == (1, True), result
    assert lab.head.ok("run", "--", "echo", "hi").stdout == b"hi\n"
    lab.release("job")
    assert (lab.head.wait(job)["state"], len(lab.starts("job"))) == ("succeeded", 1)


def test_joining_sets_a_homes_own_cluster_aside_whole(lab):
    token, ann = lab.start().invite("user", "ann"), lab.machine("ann")
    ann.ok("run", "--", "echo", "mine")
    assert "gpubus down" in ann.gpubus("join", token).stderr
    ann.ok("down")

    former = ann.ok("join", token).stderr.split("GPUBUS_HOME=")[1].split()[0]

    assert ann.json("jobs", "--all") == []
    old = {"GPUBUS_HOME": former}
    ann.ok("up", env=old)
    try:
        assert ann.ok("logs", 1, env=old).stdout == b"mine\n"
    finally:
        ann.ok("down", env=old)
    assert "is the head of that cluster" in lab.head.gpubus("join", token).stderr


def test_an_identity_works_from_every_machine_that_mounts_it(lab, tmp_path):
    def on(machine):
        state, config = tmp_path / f"state-{machine}", tmp_path / "config"
        return {"GPUBUS_HOME": "", "XDG_STATE_HOME": str(state), "XDG_CONFIG_HOME": str(config)}

    lab.start().head.ok("join", lab.invite("user", "ann"), env=on("first"))
    assert b"ann" in lab.head.ok("members", env=on("second")).stdout
    assert "only submits" in lab.head.ok("up", env=on("second")).stderr
