"""Describes the live cluster for a replay, with the hosts that `--cluster live,...` adds to it."""

from collections import Counter
from collections.abc import Sequence

from gpubus.messages.hosts import Gpu, HostView
from gpubus.messages.speeds import SpeedPage
from gpubus.sim.replay.cluster import Hosts
from gpubus.sim.replay.model_names import closest


def live_hosts(views: Sequence[HostView], learnt: SpeedPage | None) -> Hosts:
    """Return the hosts that have GPUs. What `doctor --deep` measured becomes a GPU's rating."""
    models = learnt.models if learnt else ()
    measured = {each.model: each.starting_speed for each in models if each.source == "measured"}

    def rated(gpu: Gpu) -> Gpu:
        return gpu._replace(rated_speed=measured.get(gpu.model_name(), gpu.rated_speed))

    return {view.name: tuple(rated(each.gpu) for each in view.gpus) for view in views if view.gpus}


def like_the_live_ones(added: Hosts, live: Hosts) -> Hosts:
    """Return the added hosts, whose GPUs take the name and the size of their live twins.

    The twin of an H100 is a live "NVIDIA H100 80GB HBM3". That of a GPU with no model is the
    commonest live one.
    """
    gpus = [gpu for its_gpus in live.values() for gpu in its_gpus]
    if not gpus:
        return added
    example_of = {gpu.model_name(): gpu for gpu in reversed(gpus)}

    def like_its_twin(gpu: Gpu) -> Gpu:
        model = closest(gpu.model, list(example_of)) if gpu.model else commonest_model(live)
        if model is None:
            return gpu
        twin = example_of[model]
        return gpu._replace(
            model=twin.model,
            memory_bytes=gpu.memory_bytes or twin.memory_bytes,
            rated_speed=twin.rated_speed,
        )

    groups = {its_gpus: tuple(map(like_its_twin, its_gpus)) for its_gpus in set(added.values())}
    return {name: groups[its_gpus] for name, its_gpus in added.items()}


def commonest_model(hosts: Hosts) -> str:
    counts = Counter(gpu.model_name() for gpus in hosts.values() for gpu in gpus)
    return max(counts, key=counts.__getitem__)
