"""The real nvidia-ml-py binding, in a real host, against the stub NVML library."""

import os

import pytest

from support.cluster import Cluster
from support.nvml import GIB
from support.waiting import until

SHOW_DEVICES = ("--shell", "--", "echo $CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES $GPUBUS_GPUS")
DRIVER_NOT_LOADED, VERSION_MISMATCH = 9, 18


def gpus(cluster):
    return cluster.json("hosts")[0]["gpus"]


@pytest.mark.parametrize("spelling", ["indexes", "uuids"])
def test_a_host_offers_only_the_gpus_visible_to_it(blank, driver, spelling):
    cards = [driver.card() for _ in range(4)]
    visible = "2,3" if spelling == "indexes" else f"{cards[3].uuid},{cards[2].uuid[:12]}"
    blank.up(env={"CUDA_VISIBLE_DEVICES": visible})
    assert [(g["index"], g["uuid"]) for g in gpus(blank)] == [(n, cards[n].uuid) for n in (2, 3)]
    assert blank.ok("run", "--gpus", 2, *SHOW_DEVICES).stdout == b"PCI_BUS_ID 2,3 2,3\n"


@pytest.mark.parametrize("buses", [(1, 2), (2, 1)], ids=["in order", "out of order"])
def test_a_job_gets_uuids_only_if_nvml_does_not_count_in_pci_order(blank, driver, buses):
    cards = [driver.card() for _ in buses]
    for card, bus in zip(cards, buses, strict=True):
        card.set(pci_bus=bus)
    blank.up()
    seen = blank.ok("run", "--gpus", 2, *SHOW_DEVICES).stdout.decode().split()[1]
    assert seen == ("0,1" if buses == (1, 2) else ",".join(card.uuid for card in cards))


def test_among_mixed_cards_a_job_gets_the_one_that_show_names(blank, driver):
    driver.card("Quadro P400", 2), driver.card("NVIDIA RTX A5000", 24)
    blank.up()
    blank.blocker("first", "--gpu-model", "P400")
    parse = "import os; print(*map(int, os.environ['CUDA_VISIBLE_DEVICES'].split(',')))"
    seen = blank.ok("run", "--", "python", "-c", parse, env={"CUDA_VISIBLE_DEVICES": "0"}).stdout
    assert [int(seen)] == blank.show(2)["placement"][0]["gpus"] == [1]
    card = gpus(blank)[1]
    assert (card["model"], card["memory_bytes"], card["emulated"]) == (
        "NVIDIA RTX A5000",
        24 * GIB,
        False,
    )


def test_an_unsupported_query_is_unknown_and_its_card_stays_usable(blank, driver):
    lacking = {
        ("uuid",): ["uuid"],
        ("name",): ["model"],
        ("memory", "memory_v2"): ["memory_bytes", "used_bytes"],
        ("memory_v2",): [],
        ("utilization",): ["utilization"],
        ("compute",): [],
        ("graphics",): [],
        ("mig",): [],
    }
    for queries in lacking:
        driver.card().unsupport(*queries)
    blank.up()
    unknown = [[key for key, value in gpu.items() if value is None] for gpu in gpus(blank)]
    assert unknown == [[*fields, "blocked", "reason"] for fields in lacking.values()]
    assert blank.ok("run", "--gpus", 8, *SHOW_DEVICES).stdout.split()[1] == b"0,1,2,3,4,5,6,7"
    assert b"None" not in blank.ok("hosts").stdout


def test_a_lost_card_leaves_the_others_usable(blank, driver):
    cards = [driver.card() for _ in range(4)]
    cards[1].set(lost=1)
    blank.up()
    assert [gpu["index"] for gpu in gpus(blank) if not gpu["blocked"]] == [0, 2, 3]
    cards[0].set(lost=1)
    until(lambda: gpus(blank)[0]["blocked"] == "GPU 0 has fallen off the bus")
    seen = blank.ok("run", "--gpus", 2, *SHOW_DEVICES).stdout.decode()
    assert seen == f"PCI_BUS_ID {cards[2].uuid},{cards[3].uuid} 2,3\n"


def test_a_job_waits_for_an_outsider_and_says_who(blank, driver):
    card = driver.card(memory_gib=48)
    card.use(compute=[(os.getpid(), 20 * GIB)])
    blank.up()
    job_id = blank.submit("--", "true")
    reason = blank.show(job_id)["reason"]
    assert f"pid {os.getpid()} " in reason and "20 GiB" in reason
    assert b"outside gpubus" in blank.ok("hosts").stdout

    card.use(compute=[(os.getpid(), 600 * 2**20)])  # Small and idle: it blocks nothing.
    assert blank.wait(job_id)["state"] == "succeeded"


def test_an_outsider_is_told_from_a_job_on_the_same_gpu(blank, driver):
    card = driver.card()
    blank.up()
    first = blank.blocker("first")
    own = (int(blank.until_file("first.started")), 30 * GIB)
    card.use(compute=[own], utilization=99)
    until(lambda: gpus(blank)[0]["utilization"] == 0.99)
    assert (gpus(blank)[0]["jobs"], gpus(blank)[0]["blocked"]) == ([first], None)

    card.use(compute=[own, (os.getpid(), 10 * GIB)])
    until(lambda: gpus(blank)[0]["blocked"])
    second = blank.submit("--", "true")
    blank.release("first")
    blank.wait(first)
    assert "outside gpubus" in blank.show(second)["reason"]


def test_mig_slices_are_slots_named_by_uuid(blank, driver):
    split, _ = driver.card("NVIDIA A100", 80), driver.card()
    slices = [driver.mig_slice(split, position) for position in (0, 3)]
    blank.up()
    assert [(g["index"], g["uuid"]) for g in gpus(blank)[1:]] == [
        (2, slices[0].uuid),
        (3, slices[1].uuid),
    ]
    blank.blocker("on-the-whole-card", "--min-gpu-memory", "40G")
    assert blank.ok("run", *SHOW_DEVICES).stdout.decode() == f"PCI_BUS_ID {slices[0].uuid} 2\n"


def test_a_second_cluster_cannot_offer_the_same_gpu(blank, driver, tmp_path_factory):
    driver.card()
    blank.up()
    second = Cluster(tmp_path_factory.mktemp("second"))
    try:
        refusal = second.gpubus("up", env=driver.env)
        assert refusal.returncode == 1
        assert f"pid {blank.pid('box')}" in refusal.stderr
        assert second.gpubus("status").returncode == 1
        blank.ok("down")
        second.up(env=driver.env)
    finally:
        second.destroy()


def test_with_no_driver_up_emulates_and_says_so(blank, driver):
    driver.fail_to_start(DRIVER_NOT_LOADED)
    assert "emulated GPUs" in blank.up().stderr
    assert blank.ok("run", *SHOW_DEVICES).stdout == b"PCI_BUS_ID 0\n"


def test_a_broken_driver_is_an_error_and_not_a_quiet_move_to_the_cpu(blank, driver):
    driver.fail_to_start(VERSION_MISMATCH)
    result = blank.gpubus("run", "--", "true")
    assert result.returncode == 1
    assert "driver does not work" in result.stderr and "reboot" in result.stderr


@pytest.mark.parametrize("error", [DRIVER_NOT_LOADED, VERSION_MISMATCH])
def test_a_host_whose_driver_fails_later_keeps_its_jobs_and_emulates_nothing(blank, driver, error):
    driver.card()
    running, queued = blank.blocker("job"), blank.submit("--", "true")
    driver.fail_to_start(error)
    assert "jobs wait for the GPUs of box" in blank.ok("restart").stderr
    blank.ok("cancel", running)
    assert blank.wait(running)["state"] == "cancelled"
    assert "GPU 0 is unavailable" in blank.show(queued)["reason"]
    driver.fail_to_start(0)
    blank.ok("restart")
    blank.ok("wait", queued)
