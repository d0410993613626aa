"""The weather of a fault trial."""

from collections.abc import Callable, Sequence
from random import Random

from gpubus.bus.switch import Delivery
from gpubus.messages.codec import decode
from gpubus.messages.frames import Frame
from gpubus.sim.network import Node, Weather


class Storm(Weather):
    """Loses, repeats, delays and reorders frames, cuts wires, skews clocks and crashes nodes."""

    def __init__(self, dice: Random, names: Sequence[str]) -> None:
        self.raging = True
        self.cut: set[tuple[str, int]] = set()
        self.on_crash: Callable[[str], None] = lambda name: None
        self._dice = dice
        self._loss, self._repeat, self._delay = (dice.choice((0, 0.02, 0.2)) for _ in range(3))
        self._crash = dice.choice((0, 0.005, 0.03))
        self._offsets_s = {name: dice.uniform(0, 7200) for name in names}
        self._rates = {name: dice.uniform(0.98, 1.02) for name in names}

    def copies(self, node: str, vlan: int, delivery: Delivery) -> Sequence[tuple[float, Frame]]:
        frame, chance = decode(delivery.data), self._dice.random  # The real bytes cross.
        if not self.raging:
            return ((0.0, frame),)
        if (node, vlan) in self.cut or chance() < self._loss:
            return ()
        copies = 1 + (chance() < self._repeat)
        return [(8 * chance() ** 3 * (chance() < self._delay or n), frame) for n in range(copies)]

    def clock_of(self, node: str, now_s: float) -> float:
        return self._offsets_s[node] + now_s * self._rates[node]

    def true_time(self, node: str, clock_s: float) -> float:
        return (clock_s - self._offsets_s[node]) / self._rates[node] + 1e-9

    def step_clock(self, node: str) -> None:
        """Only while it is down: a running process's clock is monotonic."""
        self._offsets_s[node] = self._dice.uniform(0, 7200)

    def crashes(self, node: Node) -> bool:
        if crashed := self.raging and self._dice.random() < self._crash:
            self.on_crash(node.name)
        return crashed
