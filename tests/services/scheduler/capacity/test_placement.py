import pytest

from gpubus.messages import asking, frames
from gpubus.messages.hosts import Gpu, GpuUse
from gpubus.model.choices import PLACEMENTS, QUEUE_ORDERS
from support.bench import GIB, from_host, from_user, gpus_of_sizes, inventory

every_rule = pytest.mark.parametrize("placement", PLACEMENTS)


def places(bench):
    return [(grant.lease.host, *grant.lease.gpus) for grant in bench.grants]


def test_reservations_are_counted_and_kept_across_a_restart(bench):
    bench.beacon("box", gpus_of_sizes(24))
    jobs = [bench.submit(gpu_memory_bytes=10 * GIB) for _ in range(10)]
    bench.restart()
    bench.beacon("box")
    assert bench.running() == jobs[:2]
    assert bench.show(jobs[2]).reason == "waiting for 10 GiB on 1 GPU: 4 GiB free on box"
    (host,) = bench.answer(from_user(asking.ListHosts())).hosts
    assert (host.free_slots, host.gpus[0].reserved_bytes) == (0, 20 * GIB)
    bench.done(jobs[0])
    assert bench.running() == jobs[1:3]


@every_rule
def test_shares_fill_one_card_and_leave_the_others_whole(new_bench, placement):
    bench = new_bench(placement=placement)
    bench.beacon("a", gpus_of_sizes(24, 24)), bench.beacon("b", gpus_of_sizes(24, 24))
    for _ in range(3):
        bench.submit(gpu_memory_bytes=8 * GIB)
    assert len(set(places(bench))) == 1


@every_rule
def test_a_job_leaves_the_only_big_card_if_that_is_no_faster(new_bench, placement):
    bench = new_bench(placement=placement)
    big, small = (gpu._replace(model="Card") for gpu in gpus_of_sizes(80, 24))
    bench.beacon("a", (big, small)), bench.beacon("b", (small,))
    bench.submit(), bench.submit(), bench.submit(min_gpu_memory_bytes=40 * GIB)
    assert places(bench)[2] == ("a", 0)


def test_a_card_is_chosen_by_a_part_of_its_name_or_by_the_size_that_it_is_sold_as(bench):
    bench.beacon(
        "box",
        (
            Gpu(index=0, uuid=None, model="Tesla T4", memory_bytes=15 * GIB),
            Gpu(index=1, uuid=None, model="RTX 4090", memory_bytes=24564 << 20),
        ),
    )
    bench.done(bench.submit(gpu_model="rtx"))
    bench.submit(min_gpu_memory_bytes=24 * GIB)
    assert places(bench) == [("box", 1)] * 2


def test_a_share_fits_beside_an_outsider_and_a_lost_card_takes_none(bench):
    use = (
        GpuUse(gpu=0, blocked="has fallen off the bus"),
        GpuUse(
            gpu=1, used_bytes=None, utilization=None, blocked="has pid 7", outside_bytes=20 * GIB
        ),
    )
    bench.beacon("box", gpus_of_sizes(48, 48), use)
    large, small = (bench.submit(gpu_memory_bytes=size * GIB) for size in (40, 10))
    assert (bench.running(), places(bench)) == ([small], [("box", 1)])
    assert "GPU 1 has pid 7" in bench.show(large).reason


def test_ranks_that_share_still_get_a_card_each(bench):
    bench.beacon("box", gpus_of_sizes(24, 24))
    bench.submit(gang="ranks", nodes=2, gpu_memory_bytes=GIB)
    assert places(bench) == [("box", 0), ("box", 1)]


def test_cores_and_memory_are_counted(bench):
    bench.beacon("box", 8, cpus=4, memory_bytes=16 * GIB)
    first, second = bench.submit(cpus=2.5), bench.submit(cpus=2)
    assert bench.show(second).reason == "waiting for 2 CPUs: 1.5 unreserved on box"
    bench.done(first)
    third, fourth = (bench.submit(memory_bytes=10 * GIB) for _ in range(2))
    assert bench.running() == [second, third]
    assert bench.show(fourth).reason == "waiting for 10 GiB of memory: 6 GiB unreserved on box"


def test_pack_puts_a_hungry_job_where_it_strands_no_gpu(new_bench):
    bench = new_bench(placement="pack")
    bench.beacon("lean", 4, cpus=8), bench.beacon("rich", 8, cpus=96)
    bench.submit(cpus=8), bench.submit(cpus=1)
    assert [host for host, _ in places(bench)] == ["rich", "lean"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (
            {"gpu_memory_bytes": 40 * GIB},
            "40 GiB on one GPU.\nThe largest is 24 GiB (box, Card 24)",
        ),
        ({"min_gpu_memory_bytes": 25 * GIB}, "Ask for less with --min-gpu-memory"),
        ({"gpu_model": "H100"}, "The models are: Card 12, Card 24."),
        ({"gpus": 2, "gpu_model": "24"}, "The largest has 1 such GPU (box)"),
        ({"cpus": 5}, "5 CPUs.\nThe most is 4 (box)"),
        ({"gpus": 0, "memory_bytes": 9 * GIB}, "9 GiB of memory.\nThe most is 8 GiB (box)"),
    ],
)
def test_what_no_host_has_is_refused_with_the_most_that_one_does(bench, spec, words):
    bench.beacon("box", gpus_of_sizes(12, 24), cpus=4, memory_bytes=8 * GIB)
    assert words in bench.answer(bench.request(**spec)).message


def test_a_host_of_an_older_release_gets_no_share(bench):
    bench.beacon("old", gpus_of_sizes(24), level=0)
    assert "Upgrade gpubus" in bench.answer(bench.request(gpu_memory_bytes=GIB)).message


def test_a_job_waits_while_its_owners_runner_is_away_and_others_pass_it(bench):
    bench.beacon("box", 1)
    blocker, anns, bobs = (bench.submit(user=u, machine="machine") for u in ("ann", "ann", "bob"))
    bench.step(from_host("box", frames.Beacon(inventory=inventory(1), away=("ann",))))
    bench.done(blocker), bench.done(bobs)
    assert "runner on box" in bench.show(anns).reason
    bench.beacon("box")
    assert bench.running() == [anns]


def two_vlans(new_bench, **settings):
    bench = new_bench(**settings)
    bench.beacon("a", 2, vlan=10), bench.beacon("b", 2, vlan=20)
    return bench


@every_rule
def test_a_job_prefers_its_own_vlan_and_then_borrows(new_bench, placement):
    bench = two_vlans(new_bench, placement=placement)
    for _ in range(3):
        bench.submit(on_vlan=20)
    assert [host for host, _ in places(bench)] == ["b", "b", "a"]


@pytest.mark.parametrize("queue", QUEUE_ORDERS)
def test_a_vlans_owners_get_their_gpus_back_first(new_bench, queue):
    bench = two_vlans(new_bench, queue=queue, owned_vlans=(20,))
    borrowers = [bench.submit(priority=5, estimate_s=1) for _ in range(6)]
    bench.step(after_s=2)
    owners = bench.submit(user="bob", on_vlan=20, gpus=2)
    bench.restart()
    bench.beacon("a"), bench.beacon("b")
    bench.done(borrowers[2]), bench.done(borrowers[0])
    assert bench.running() == [borrowers[1], borrowers[3], borrowers[4]]
    bench.done(borrowers[3])
    assert (bench.grants[-1].job_id, bench.grants[-1].lease.host) == (owners, "b")


def test_a_host_that_was_forgotten_and_came_back_is_offered_once(bench):
    for _ in range(10):  # The two are met in the order of their addresses in memory.
        bench.beacon("box", 2)
        bench.submit(), bench.done(*bench.running())
        bench.submit(), bench.step(after_s=60)
        bench.step(from_user(asking.ForgetHost(name="box"), role="admin"))
    assert len(bench.grants) == 20


def test_a_share_is_refused_when_no_gpu_has_a_known_size(bench):
    bench.beacon("box", 1)
    refusal = bench.answer(bench.request(gpu_memory_bytes=GIB))
    assert "No GPU has a known size.\nLeave out --gpu-memory" in refusal.message
