"""Phrases that say what a shape asks for."""

from gpubus.messages.levels import MOVING_FILES
from gpubus.model.gpu_sizes import models_listed_in
from gpubus.model.text import path_text, some_of
from gpubus.model.units import counted, format_size
from gpubus.services.scheduler.capacity.shape import Shape


def describe_shape(shape: Shape) -> str:
    """Return a phrase for the whole job, such as "2 hosts with 4 GPUs each"."""
    if shape.nodes == 1:
        return describe_gpus(shape)
    if shape.gang == "ranks":
        ranks = counted(shape.nodes, "rank")
        return f"{ranks} with a GPU each" if shape.gpus else ranks
    return f"{counted(shape.nodes, 'host')} with {describe_gpus(shape)} each"


def describe_gpus(shape: Shape) -> str:
    """Return a phrase for one rank's GPUs, such as "2 GPUs of 24 GiB or more"."""
    resources = shape.resources
    gpus = counted(shape.gpus, "GPU")
    if resources.min_gpu_memory_bytes:
        gpus += f" of {format_size(resources.min_gpu_memory_bytes)} or more"
    if models := models_listed_in(resources.gpu_model):
        gpus += f" of the model {' or '.join(models)}"
    elif resources.gpu_model:
        gpus += f" with {resources.gpu_model!r} in {'its' if shape.gpus == 1 else 'their'} name"
    if resources.gpu_memory_bytes:
        on = "on each of" if shape.gpus > 1 else "on"
        return f"{format_size(resources.gpu_memory_bytes)} {on} {gpus}"
    return gpus


def describe_host(shape: Shape) -> str:
    """Return a phrase for a host that would do, such as "a host with 1 GPU, on VLAN 20"."""
    resources = shape.resources
    parts = [describe_gpus(shape)] if shape.gpus else []
    if resources.cpus > 0:
        parts.append(f"{resources.cpus:g} CPUs")
    if resources.memory_bytes > 0:
        parts.append(f"{format_size(resources.memory_bytes)} of memory")
    host = f"a host with {', '.join(parts)}" if parts else "a host"
    if constraints := shape.constraints:
        if constraints.host:
            host += f", named {constraints.host}"
        if constraints.vlan:
            host += f", on VLAN {constraints.vlan}"
        if constraints.exclude:
            host += f", other than {some_of(constraints.exclude)}"
        if constraints.needs:
            host += f", that has {path_text(constraints.needs[0])}"
        for software in dict.fromkeys(need.in_words() for need in constraints.software):
            host += f", that has {software}"
        if constraints.unconfined:
            host += ", that does not confine its owner's jobs"
        if constraints.moves_files:
            host += f", whose gpubus is release {MOVING_FILES.release} or later"
    return host
