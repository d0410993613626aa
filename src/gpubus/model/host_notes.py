"""The note of a host's arrival: logged live, or made later from a listing of the hosts."""

from collections.abc import Sequence

from gpubus.messages.hosts import UNNAMED_EMULATED_MODEL, Gpu
from gpubus.model.effects import Note


def up(host: str, gpus: Sequence[Gpu]) -> Note:
    fields: dict[str, object] = {"host": host, "gpus": [gpu.index for gpu in gpus]}
    if models := models_of(gpus):
        fields["models"] = models
    return Note("host_up", fields)


def models_of(gpus: Sequence[Gpu]) -> list[str]:
    """Return each GPU's model as a run's events give it, or no item at all if none has a name."""
    models = ["" if gpu.model == UNNAMED_EMULATED_MODEL else gpu.model_name() for gpu in gpus]
    return models if any(models) else []
