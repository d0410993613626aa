"""How an operation tells a person what it is doing. The Python API says nothing."""

from gpubus.services.client.core import Watch


class Observer:
    def accepted(self, watch: Watch) -> None:
        """Called for each job in turn, once it is durable."""

    def notice(self, text: str) -> None:
        """Something worth knowing, as a sentence."""

    def progress(self, doing: str, done_bytes: int, total_bytes: int) -> None:
        """Called often. The last call has both numbers equal."""
