"""A job goes only to a host whose gpubus and tools can run it."""

import pytest

from gpubus.messages.frames import Refused
from gpubus.messages.hosts import Unconfined
from gpubus.messages.levels import LEVEL_OF_0_3
from gpubus.messages.specs import PortMapping
from support.bench import SchedulerBench

IN_PLACE = {"machine": "machine"}


@pytest.fixture
def bench(tmp_path):
    return SchedulerBench(tmp_path / "journal.db")


@pytest.mark.parametrize(
    ("options", "tool"),
    [
        ({"requirements_kind": "conda"}, "conda"),
        ({"requirements_kind": "pixi"}, "pixi"),
        ({"image": "lab/torch"}, "podman"),
        ({"image": "lab/torch"}, "apptainer"),
    ],
)
def test_a_job_waits_for_the_host_that_has_its_tool(bench, options, tool):
    bench.beacon("bare", 1)
    bench.beacon("equipped", 1, tools=(tool,))
    first = bench.submit(**options, **IN_PLACE)
    second = bench.submit(**options, **IN_PLACE)
    assert bench.show(first).leases[0].host == "equipped"
    assert bench.show(second).state == "queued"


def test_a_tool_that_no_host_has_is_refused_until_one_installs_it(bench):
    bench.beacon("bare", 1, tools=("conda",))
    refusal = bench.answer(bench.request(requirements_kind="pixi", **IN_PLACE))
    assert isinstance(refusal, Refused)
    assert "--requirements needs pixi" in refusal.message
    assert "bare" in refusal.message

    waiting = bench.submit(requirements_kind="pixi", wait_for_host=True, **IN_PLACE)
    assert "that has pixi" in bench.show(waiting).reason
    bench.beacon("bare", 1, tools=("conda", "pixi"))
    assert bench.running() == [waiting]


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"requirements_kind": "uv"}, "--requirements"),
        ({"ports": (PortMapping(port=6006),)}, "--port"),
        ({"stdin": True}, "--stdin"),
        ({"idle_limit_s": 60.0}, "--idle-limit"),
    ],
)
def test_an_option_that_an_old_host_would_ignore_is_refused(bench, options, flag):
    bench.beacon("old", 1, level=LEVEL_OF_0_3)
    refusal = bench.answer(bench.request(**options, **IN_PLACE))
    assert f"{flag} needs gpubus 0.4" in refusal.message


def test_a_container_goes_only_to_a_host_that_does_not_confine_its_owner(bench):
    bench.beacon("annes", 1, tools=("podman",), unconfined=Unconfined(users=("anne",)))
    refusal = bench.answer(bench.request(image="lab/torch", **IN_PLACE))
    assert "these hosts confine yours: annes" in refusal.message

    bench.beacon("runners", 1, tools=("podman",), unconfined=Unconfined(users=("ann",)))
    first, second = (bench.submit(image="lab/torch", **IN_PLACE) for _ in range(2))
    assert bench.show(first).leases[0].host == "runners"
    assert bench.show(second).state == "queued"


def test_a_podman_with_no_cdi_devices_gets_only_the_jobs_that_have_no_gpu(bench):
    bench.beacon("box", 1, tools=("podman-without-gpus",))
    refusal = bench.answer(bench.request(image="lab/torch", **IN_PLACE))
    assert "Podman has no CDI devices on box" in refusal.message
    job = bench.submit(image="lab/torch", gpus=0, **IN_PLACE)
    assert bench.running() == [job]
