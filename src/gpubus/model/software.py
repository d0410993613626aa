"""What a job needs of the software on its host: a recent gpubus, and tools that gpubus calls."""

from collections.abc import Collection
from typing import NamedTuple

from gpubus.messages import levels
from gpubus.messages.specs import JobSpec
from gpubus.model.errors import InputError
from gpubus.model.images import Image, parse_image

# The tools that a host may have. "conda" stands for micromamba, mamba or conda itself. Every host
# has uv, since gpubus depends on it.
CONDA = "conda"
PIXI = "pixi"
APPTAINER = "apptainer"
PODMAN = "podman"
PODMAN_WITHOUT_GPUS = "podman-without-gpus"  # It has no CDI devices for its host's GPUs.

_NAMES = {
    CONDA: "conda, mamba or micromamba",
    APPTAINER: "Apptainer",
    PODMAN: "Podman",
    PODMAN_WITHOUT_GPUS: "Podman",
}


class Need(NamedTuple):
    """What one option of a job needs of the host."""

    option: str
    feature: levels.Feature
    tools: tuple[str, ...] = ()  # The host must have one of these, if there are any.

    def is_met_by(self, level: int, tools: Collection[str]) -> bool:
        has_tool = not self.tools or any(tool in tools for tool in self.tools)
        return has_tool and self.feature.is_known_at(level)

    def in_words(self) -> str:
        """Return what the host must have, such as "Apptainer or Podman"."""
        if self.tools:
            return " or ".join(dict.fromkeys(_NAMES.get(tool, tool) for tool in self.tools))
        return f"gpubus {self.feature.release} or later"


def needs_of(spec: JobSpec) -> tuple[Need, ...]:
    """Return what the job needs of a host, beyond what every host of release 0.3 has."""
    needs = []
    if spec.requirements_kind == "uv":
        needs.append(Need("--requirements", levels.ENVIRONMENTS))
    elif spec.requirements_kind:
        needs.append(Need("--requirements", levels.ENVIRONMENTS, (spec.requirements_kind,)))
    if spec.image:
        runtimes = runtimes_for(spec.image)
        if PODMAN in runtimes and not spec.gpus:
            runtimes += (PODMAN_WITHOUT_GPUS,)
        needs.append(Need("--image", levels.ENVIRONMENTS, runtimes))
    if spec.ports:
        needs.append(Need("--port", levels.STREAMS))
    if spec.stdin:
        needs.append(Need("--stdin", levels.STREAMS))
    if spec.interactive == "shell":
        needs.append(Need("terminal", levels.STREAMS))
    if spec.idle_limit_s:
        needs.append(Need("--idle-limit", levels.IDLE_LIMITS))
    return tuple(needs)


def runtimes_for(reference: str) -> tuple[str, ...]:
    """Return the runtimes that can run an image, the one that a host prefers first."""
    image = _parsed(reference)
    if image and image.source in ("sif", "library"):
        return (APPTAINER,)
    return (PODMAN,) if image and image.source == "store" else (APPTAINER, PODMAN)


def paths_needed_by(spec: JobSpec) -> tuple[bytes, ...]:
    """Return the paths that the job's host must have: its `--needs`, and perhaps its image."""
    image = _parsed(spec.image) if spec.image else None
    if image and image.is_file() and image.location.startswith("/"):
        return (*spec.needs, image.location.encode())
    return spec.needs


def _parsed(reference: str) -> Image | None:
    """Return None for a reference that no client of this release sends. Its host refuses that."""
    try:
        return parse_image(reference)
    except InputError:
        return None
