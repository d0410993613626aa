"""The parts of a container that need no runtime. tests/system has whole containers."""

import subprocess

import pytest

from gpubus.messages.hosts import Gpu
from gpubus.messages.specs import unpack_env
from gpubus.model.errors import GpubusError
from gpubus.model.job_variables import with_additions
from gpubus.services.host import podman_gpus
from gpubus.services.host.workshop.launch.containers.variables import variables_script

OF_THE_IMAGE = {b"PATH": b"/usr/bin:/bin", b"PYTHONPATH": b"/image", b"A": b"image", b"B": b"image"}


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_given_variables_outrank_the_images_and_inherited_ones_do_not(shell):
    given = {b"A": b"'\"$(id)\n\xff\\", b"odd.name": b"x y"}
    inherited = {b"B": b"host", b"C": b"host", b"UID": b"1", b"PYTHONPATH": b"/host"}
    inherited |= {b"CONDA_PREFIX": b"/conda", b"BASH_FUNC_module%%": b"() { :; }"}
    env = with_additions(given | inherited, {b"PYTHONPATH": b"/hook", b"RANK": b"2"})
    script = variables_script(env, given) + 'exec "$@"'

    listing = subprocess.check_output([shell, "-c", script, "sh", "env", "-0"], env=OF_THE_IMAGE)

    wanted = {b"B": b"image", b"C": b"host", b"PYTHONPATH": b"/hook:/image", b"RANK": b"2"}
    assert unpack_env(listing).items() >= (given | wanted).items()
    assert b"conda" not in listing and b"module" not in listing


def test_podman_gets_each_gpu_by_its_uuid_or_else_its_index_and_counts_from_0():
    granted = [Gpu(index=5, uuid="GPU-five"), Gpu(index=2, uuid="GPU-two")]

    devices = podman_gpus.devices_for(granted, {"GPU-five", "5", "2"})

    assert devices == ["nvidia.com/gpu=GPU-five", "nvidia.com/gpu=2"]
    assert podman_gpus.visible_inside(granted) == "1,0"
    assert podman_gpus.visible_inside([Gpu(index=3, uuid="MIG-a", mig=True)]) == "MIG-a"


def test_a_gpu_that_no_specification_names_is_an_error_with_the_command_to_run(
    tmp_path, monkeypatch
):
    (tmp_path / "nvidia.yaml").write_text('kind: nvidia.com/gpu\ndevices:\n- name: "0"\n')
    (tmp_path / "other.yaml").write_text('kind: amd.com/gpu\ndevices:\n- name: "1"\n')
    monkeypatch.setattr(podman_gpus, "SPECIFICATION_FOLDERS", (tmp_path, tmp_path / "missing"))
    assert podman_gpus.specified_names() == {"0"}

    with pytest.raises(GpubusError, match=r"no CDI device for GPU 1.*nvidia-ctk cdi generate"):
        podman_gpus.devices_for([Gpu(index=1, uuid="GPU-one")], podman_gpus.specified_names())
