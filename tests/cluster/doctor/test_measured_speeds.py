"""What the deep doctor makes of its probes' rates. tests/gpu has them measured on real GPUs."""

import pytest

from gpubus.cluster.doctor.deep.jobs import Probe
from gpubus.cluster.doctor.deep.speeds import measure_models
from gpubus.cluster.doctor.deep.verdicts import GpuTrial
from gpubus.messages.hosts import Gpu, GpuUse, GpuView

OF_A_V100 = {"float32_flops": 14e12, "float16_flops": 90e12, "memory_bytes": 750e9}


class Jobs:
    """Stands in for the doctor's connection, and keeps what it is given to send."""

    def __init__(self, is_the_admins):
        self.is_the_admins = lambda: is_the_admins
        self.sent = {}
        self.report_speeds = self.sent.update


def trial(model, times_a_v100=1.0, is_emulated=False, **reported):
    gpu = Gpu(index=0, uuid="GPU-1", model=model, emulated=is_emulated)
    report = {
        "indexes": "0",
        "uuids": ["1"],
        "has_torch": True,
        "product": {"is_right": True},
        "rates": {name: times_a_v100 * rate for name, rate in OF_A_V100.items()},
    }
    before = GpuView(gpu=gpu, use=GpuUse(gpu=0), jobs=())
    return GpuTrial(host="box", before=before, cold=Probe(job=None, reports=[report | reported]))


def test_a_models_speed_is_the_median_of_its_real_gpus_that_worked():
    admin = Jobs(is_the_admins=True)
    trials = [
        *(trial("New", speed) for speed in (0.5, 3, 3.1)),
        trial("New", 0.1, product={"is_right": False}),
        trial("Tesla V100"),
        trial("K80", 0.001, is_emulated=True),
        trial("Small", rates_error="OutOfMemoryError: no room"),
    ]

    findings = list(measure_models(trials, admin))

    assert admin.sent == pytest.approx({"New": 3, "Tesla V100": 1}, rel=0.05)
    assert [each.verdict for each in findings] == ["skip", "ok", "ok"]
    assert "no room" in findings[0].detail and "by 3 GPUs" in findings[1].detail


def test_a_user_sees_the_speed_and_the_scheduler_is_not_told():
    user = Jobs(is_the_admins=False)

    (finding,) = measure_models([trial("Tesla V100")], user)

    assert user.sent == {}
    assert "times as fast as a V100" in finding.detail and "only from the admin" in finding.detail
