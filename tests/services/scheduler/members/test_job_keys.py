"""What the scheduler lets a job do with its own key."""

from itertools import count

import pytest

from gpubus.messages import asking, files, joining
from gpubus.messages.calls import Relay
from gpubus.messages.codec import encode
from gpubus.messages.files import Pin
from gpubus.messages.frames import Ack, Frame, JobRequest, ReadLog, Refused
from gpubus.messages.job_keys import KEY_HAS_ENDED, MAX_DEPTH, CheckRequest, JobAddress
from gpubus.messages.jobs import Selection
from gpubus.messages.specs import DataSet, Inputs, JobSpec, Mount, SharedPath
from support.bench import FAILURE, from_host, from_user

IN_PLACE = {"machine": "machine", "origin": "machine", "gpus": 0}
SNAPSHOT = {"snapshot": b"s" * 32, "gpus": 0}
CIFAR = DataSet(owner="ann", name="cifar", version=1, root=b"r" * 32, files=1, size_bytes=1)
_keys = count()


@pytest.fixture
def bench(bench):
    bench.beacon("box", 1, cpu_jobs=100)
    return bench


def answer_to(bench, frame):
    """Return the answer to a request, with a Store that pins whatever it is asked to."""
    sends = bench.step(frame).send
    if pins := [send for send in sends if isinstance(send.body, Pin)]:
        acks = [
            Frame(src="store.0", role="store", dst="scheduler", body=Ack(), path=(10,), ref=pin.ref)
            for pin in pins
        ]
        sends = bench.step(*acks).send
    return next(send.body for send in sends if send.dst == frame.src and send.ref)


def started(bench, **options):
    return Key(bench, answer_to(bench, bench.request(**options)).job_id)


def only(job_id):
    return Selection(ranges=((job_id, job_id),))


class Key:
    """The key of a job's present attempt."""

    def __init__(self, bench, job_id):
        self.id = job_id
        self._bench = bench
        job = bench.core.state.jobs[job_id]
        self.address = JobAddress(job.user, job.leases[0].host, job.leases[0].number, "port")

    def frame(self, body):
        src = self.address.as_text()
        return Frame(src=src, role="job", dst="scheduler", body=body, path=(20,), ref=1)

    def ask(self, body):
        return answer_to(self._bench, self.frame(body))

    def submit(self, spec=IN_PLACE, **fields):
        fields = {"key": str(next(_keys)), **fields}
        return self.ask(JobRequest(spec=JobSpec(argv=(b"true",), **spec), **fields))

    def child(self, spec=IN_PLACE, **fields):
        return self._bench.show(self.submit(spec, **fields).job_id)

    def lists(self):
        return [job.id for job in self.ask(asking.ListJobs(selection=Selection())).jobs]

    def refusal_of(self, body):
        """Return why a host or the Store would be told to refuse this request, if it would."""
        check = CheckRequest(request=encode(self.frame(body)))
        (send,) = self._bench.step(from_host("box", check)).send
        return send.body.refusal


def test_a_child_is_its_parents_owners_and_on_that_owners_vlan(bench):
    parent = started(bench, on_vlan=30, **IN_PLACE)
    child = parent.child(parent=99)
    assert (child.user, child.parent(), child.own_vlan) == ("ann", parent.id, 30)


@pytest.mark.parametrize(("option", "own", "other"), [("host", "box", "far"), ("vlan", 10, 20)])
def test_a_child_stays_on_the_hosts_that_its_parent_was_sent_to(bench, option, own, other):
    parent = started(bench, **SNAPSHOT, **{option: own})
    assert getattr(parent.child(SNAPSHOT).spec, option) == own
    refusal = parent.submit(SNAPSHOT | {option: other, "wait_for_host": True})
    assert f"with --{option} {own}, so its children can run only there" in refusal.message


def test_a_child_keeps_off_the_hosts_that_its_parent_excluded(bench):
    bench.beacon("far", 1, cpu_jobs=100)
    parent = started(bench, **SNAPSHOT, exclude=("far",))
    assert parent.child(SNAPSHOT).spec.exclude == ("far",)
    assert "with --exclude far" in parent.submit(SNAPSHOT | {"host": "far"}).message


def test_a_childs_notice_stays_on_its_parents_host_too(bench):
    bench.beacon("far", 1, cpu_jobs=100)
    parent = started(bench, host="box", **SNAPSHOT)
    answer_to(bench, from_user(asking.DrainHost(name="box", draining=True), "admin", "admin"))
    child = parent.child(SNAPSHOT | {"notify": True})
    parent.ask(asking.CancelJobs(selection=only(child.id)))
    bench.step(after_s=1.0)
    notice = bench.show(child.id + 1)
    assert (notice.state, notice.spec.host) == ("queued", "box")


def test_a_job_sees_and_cancels_its_descendants_and_no_other_job(bench):
    parent = started(bench, **IN_PLACE)
    child = Key(bench, parent.child().id)
    other = bench.submit(**IN_PLACE)
    grandchild = child.child().id
    bench.restart()
    assert (parent.lists(), child.lists()) == ([child.id, grandchild], [grandchild])
    assert parent.ask(asking.ListJobs(selection=only(parent.id))).jobs[0].id == parent.id
    for body in (
        asking.ListJobs(selection=only(other)),
        asking.WatchJobs(job_ids=(other,)),
        asking.CancelJobs(selection=Selection(ranges=((child.id, grandchild),))),
        asking.UpdateJobs(selection=only(other), priority=-5),
        files.Fetched(job_id=other, user="ann", attempt=1),
    ):
        assert "is not a descendant" in parent.ask(body).message
    assert "not to itself" in parent.ask(asking.CancelJobs(selection=only(parent.id))).message
    assert parent.ask(asking.CancelJobs(selection=Selection(user="ann"))).total == 2
    cancelled = [job.id for job in bench.core.state.jobs.values() if job.cancelled_by]
    assert cancelled == [child.id, grandchild]


@pytest.mark.parametrize(
    "body", [files.Prune(user="ann"), joining.ListMembers(), asking.ListEnded(since_at=0.0)]
)
def test_a_job_cannot_prune_or_read_the_roster_or_the_history(bench, body):
    assert isinstance(started(bench, **IN_PLACE).ask(body), Refused)


def test_hosts_are_told_to_serve_a_job_only_its_descendants(bench):
    parent = started(bench, **IN_PLACE)
    child = parent.child().id
    other = bench.submit(**IN_PLACE)
    log = ReadLog(job_id=child, user="ann", number=1, stream="stdout")
    assert parent.refusal_of(log) is None
    assert parent.refusal_of(log._replace(job_id=other))
    assert parent.refusal_of(log._replace(user="bob"))
    assert parent.refusal_of(Relay(job_id=other, user="ann", number=1, data=b""))
    assert parent.refusal_of(files.Prune(user="ann"))
    bench.done(parent.id)
    assert parent.refusal_of(log) == KEY_HAS_ENDED


def test_a_key_ends_with_its_attempt_and_the_next_attempt_sees_the_earlier_children(bench):
    first = started(bench, retries=1, **IN_PLACE)
    child = first.child().id
    bench.done(first.id, FAILURE)
    assert first.submit().message == KEY_HAS_ENDED
    assert Key(bench, first.id).lists() == [child]


def test_a_host_cannot_speak_for_a_lease_of_another_host_or_user(bench):
    parent = started(bench, **IN_PLACE)
    bench.beacon("other", 1)
    address = parent.address
    for forged in (address._replace(host="other"), address._replace(user="bob")):
        parent.address = forged
        assert parent.submit().message == KEY_HAS_ENDED


def test_a_cancelled_parent_leaves_its_children_and_can_submit_no_more(bench):
    parent = started(bench, **IN_PLACE)
    child = parent.submit(key="first").job_id
    bench.cancel(parent.id)
    assert "has been cancelled" in parent.submit().message
    assert parent.submit(key="first").job_id == child
    assert bench.show(child).cancelled_by is None
    assert parent.ask(asking.CancelJobs(selection=Selection())).total == 1


def test_depth_is_capped_for_a_jobs_key_and_not_for_its_owners(bench):
    job = started(bench, **IN_PLACE)
    for _ in range(MAX_DEPTH):
        job = Key(bench, job.submit().job_id)
    assert f"{MAX_DEPTH} generations" in job.submit().message
    request = bench.request(**IN_PLACE)
    child = bench.answer(from_user(request.body._replace(parent=job.id))).job_id
    assert bench.show(child).parent() == job.id


def test_a_user_cannot_make_a_job_the_child_of_another_users(bench):
    parent = started(bench, **IN_PLACE)
    request = bench.request(**IN_PLACE).body._replace(parent=parent.id)
    assert bench.show(bench.answer(from_user(request, "bob")).job_id).parent() is None


def test_a_child_gets_nothing_of_its_owners_other_jobs(bench):
    other = started(bench, key="theirs", **SNAPSHOT).id
    parent = started(bench, **SNAPSHOT)
    span = ((other, other),)
    assert "not a descendant" in parent.submit(SNAPSHOT, env_of=other).message
    for fields in ({"resumes": other}, {"after": span}, {"inputs": (Inputs(jobs=span),)}):
        assert "not a descendant" in parent.submit(SNAPSHOT | fields).message
    child = parent.child(SNAPSHOT, key="theirs", sweep="theirs")
    assert child.sweep == child.id != other
    family = ((parent.id, child.id),)
    assert parent.child(SNAPSHOT | {"after": family, "inputs": (Inputs(jobs=family),)})


def test_a_child_has_only_the_data_sets_of_its_parent(bench):
    parent = started(bench, **SNAPSHOT)
    mounts = (Mount(data=CIFAR, path=b"cifar"),)
    assert "Give the parent --data" in parent.submit(SNAPSHOT | {"data": mounts}).message


def test_a_child_runs_in_place_only_where_its_parent_does(bench):
    assert "cannot run in place" in started(bench, **SNAPSHOT).submit(IN_PLACE).message
    parent = started(bench, **IN_PLACE)
    for machine in ("elsewhere", None):
        assert "only where that job does" in parent.submit({"machine": machine}).message
    shared = SharedPath(path=b"/", proof="anything")
    assert parent.child(IN_PLACE | {"shared": shared}).spec.shared is None


def test_a_child_cannot_claim_the_origin_that_would_make_it_roots(bench):
    claim = SNAPSHOT | {"origin": "machine"}
    assert started(bench, **SNAPSHOT).child(claim).spec.origin is None
    away = started(bench, origin="head", **SNAPSHOT)
    assert away.child(SNAPSHOT | {"origin": "head"}).spec.origin is None
    visitor = started(bench, **IN_PLACE | {"origin": "head"})
    assert visitor.child(IN_PLACE).spec.origin not in (None, "machine")
    at_home = started(bench, **claim)
    assert at_home.child(claim).spec.origin == "machine"
    bench.beacon("root-host", 1, uid=0)  # So `box` may only be claiming to be that machine.
    assert at_home.child(claim).spec.origin is None
