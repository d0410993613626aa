"""What the references that people type after `--image` name."""

import pytest

from gpubus.model.errors import InputError
from gpubus.model.images import parse_image
from gpubus.model.software import runtimes_for

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("typed", "source", "location"),
    [
        ("ubuntu", "registry", "docker.io/library/ubuntu:latest"),
        ("pytorch/pytorch:2.4", "registry", "docker.io/pytorch/pytorch:2.4"),
        ("docker://python:3.11-slim", "registry", "docker.io/library/python:3.11-slim"),
        ("nvcr.io/nvidia/pytorch:24.08-py3", "registry", "nvcr.io/nvidia/pytorch:24.08-py3"),
        ("localhost:5000/net", "registry", "localhost:5000/net:latest"),
        (f"lab/net:1@{DIGEST}", "registry", f"docker.io/lab/net@{DIGEST}"),
        ("localhost/mine:1", "store", "localhost/mine:1"),
        (DIGEST, "store", DIGEST),
        ("oras://ghcr.io/lab/net.sif", "library", "oras://ghcr.io/lab/net.sif"),
        ("/images/My Torch.sif", "sif", "/images/My Torch.sif"),
        ("net.tar.gz", "archive", "net.tar.gz"),
        ("oci-archive:saved", "archive", "saved"),
    ],
)
def test_a_reference_is_completed_as_docker_would(typed, source, location):
    image = parse_image(typed)
    assert (image.source, image.location) == (source, location)


@pytest.mark.parametrize(
    "typed",
    ["--privileged", "a b", "$(id)", "Ubuntu", "net:", "a\nb.sif", "./folder", "docker-daemon:net"],
)
def test_text_that_names_no_image_is_refused(typed):
    with pytest.raises(InputError, match="is no image's name or path"):
        parse_image(typed)


def test_some_references_need_one_runtime():
    assert runtimes_for("torch.sif") == ("apptainer",)
    assert runtimes_for("localhost/mine") == ("podman",)
    assert runtimes_for("torch.tar") == ("apptainer", "podman")
