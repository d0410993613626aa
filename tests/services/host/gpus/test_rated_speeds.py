"""A real host works out its GPUs' speeds from the stub NVML library's figures."""

import pytest

from gpubus.messages.hosts import Gpu
from gpubus.model.gpu_speeds import speed_by_name
from gpubus.services.host.gpus.numbering import recognized
from gpubus.services.host.gpus.nvml import Sample, ScannedGpu
from support.nvml import UNKNOWN

# The clocks are those that nvidia-smi shows on these models.
FIGURES = ("major", "minor", "cores", "clock_mhz", "memory_mhz", "bus_bits")
A100 = dict(zip(FIGURES, (8, 0, 6912, 1410, 1593, 5120), strict=True))
A5000 = dict(zip(FIGURES, (8, 6, 8192, 2100, 8001, 384), strict=True))
T4 = dict(zip(FIGURES, (7, 5, 2560, 1590, 5001, 256), strict=True))


def test_nvmls_figures_give_the_speed_that_the_name_does_or_else_none(blank, driver):
    whole = {"NVIDIA A100-SXM4-80GB": A100, "NVIDIA RTX A5000": A5000, "Tesla T4": T4}
    for name, figures in whole.items():
        driver.card(name).set(**figures)
    driver.card("Graphics Device").set(**T4)
    in_slices = driver.card("NVIDIA A100-SXM4-80GB", memory_gib=80)
    in_slices.set(**A100)
    in_slices.unsupport("cores")
    slice_name = "NVIDIA A100-SXM4-80GB MIG 2g.20gb"
    driver.mig_slice(in_slices, 0).set(name=slice_name, multiprocessors=28)
    driver.card("NVIDIA GB10").set(**T4 | {"bus_bits": 0})
    driver.card("Tesla K80")
    failing = driver.card("Prototype")
    failing.set(**T4)
    failing.fail(UNKNOWN, "clock_mhz")
    blank.up()

    models = {each["model"]: each for each in blank.json("speeds")["models"]}

    for name in (*whole, slice_name):
        assert models[name]["source"] == "nvml"
        assert models[name]["speed"] == pytest.approx(speed_by_name(name), rel=0.1)
    assert models["Graphics Device"]["speed"] == models["Tesla T4"]["speed"]
    sources = [models[name]["source"] for name in ("NVIDIA GB10", "Tesla K80", "Prototype")]
    assert sources == ["name", "name", "unknown"]
    assert blank.json("hosts")[0]["free_slots"] == 8


@pytest.mark.parametrize(("now", "kept"), [(None, 2.0), (2.05, 2.0), (3.0, 3.0)])
def test_a_gpu_keeps_its_speed_unless_that_has_really_changed(now, kept):
    before = Gpu(index=0, uuid="GPU-1", rated_speed=2.0)
    scanned = ScannedGpu(gpu=before._replace(rated_speed=now), sample=Sample(), parent=0)

    (card,) = recognized([scanned], [before])

    assert card.gpu.rated_speed == kept
