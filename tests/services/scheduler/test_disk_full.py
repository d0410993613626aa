from gpubus.messages.asking import Accepted, ListHosts
from gpubus.messages.frames import Beacon, Frame, Refused
from gpubus.messages.hosts import Health
from gpubus.services.scheduler.disk_full import FullDiskCore
from support.bench import from_user


def test_a_full_disk_refuses_only_the_jobs_that_are_not_in_the_journal(bench):
    bench.beacon("box", 1)
    request = bench.request()
    job_id = bench.answer(request).job_id  # This answer is lost, so its client asks again.
    bench.restart()

    effects = FullDiskCore(bench.core, "no room.").step([request, bench.request()], bench.now_s)

    old, new = (send.body for send in effects.send if send.ref)
    assert old == Accepted(job_id=job_id) and isinstance(new, Refused) and not effects.persist


def test_the_hosts_are_shown_as_they_are_while_the_journals_disk_is_full(bench):
    bench.beacon("box", 1)
    bench.restart()
    inventory = bench.core.state.hosts["box"].inventory
    beacon = Beacon(inventory=inventory, free_slots=1, health=Health(problem="its disk is full"))
    frame = Frame(src="box", role="host", dst="scheduler", body=beacon, path=(10,))

    effects = FullDiskCore(bench.core, "no room.").step(
        [frame, from_user(ListHosts())], bench.now_s
    )

    (listing,) = (send.body for send in effects.send if send.ref)
    assert listing.hosts[0].reason == "its disk is full" and not effects.persist
