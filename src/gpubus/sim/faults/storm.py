"""The `Weather` of a fault trial."""

from collections.abc import Callable, Sequence
from random import Random

from gpubus.bus.switch import Delivery
from gpubus.messages.frames import Frame
from gpubus.sim.network import Node, Weather

LONGEST_DELAY_S = 8
_FRAME_RISKS = (0, 0.02, 0.2)


class Storm(Weather):
    """Loses, repeats, delays and reorders frames, cuts wires, skews clocks and crashes nodes."""

    tests_the_codec = True

    def __init__(self, dice: Random, names: Sequence[str], punctual: Sequence[str] = ()) -> None:
        """`names` are the nodes whose clocks it skews. It delays no frame from the `punctual`."""
        self._punctual = punctual
        self.raging = True  # Once this is cleared nothing more goes wrong, but clocks stay skewed.
        self.cut: set[tuple[str, int]] = set()  # The cut wires, each as a node and a VLAN.
        self.on_crash: Callable[[str], None] = lambda name: None
        self._dice = dice
        # These four are probabilities: for each frame, and for each effect.
        self._loss = dice.choice(_FRAME_RISKS)
        self._repeat = dice.choice(_FRAME_RISKS)
        self._delay = dice.choice(_FRAME_RISKS)
        self._crash = dice.choice((0, 0.005, 0.03))
        self._offsets_s = {name: dice.uniform(0, 7200) for name in names}
        self._rates = {name: dice.uniform(0.98, 1.02) for name in names}

    def copies(self, node: str, vlan: int, delivery: Delivery) -> Sequence[tuple[float, Frame]]:
        frame = delivery.frame
        chance = self._dice.random
        if not self.raging:
            return ((0.0, frame),)
        if (node, vlan) in self.cut or chance() < self._loss:
            return ()
        if frame.src in self._punctual:
            return ((0.0, frame),)
        count = 2 if chance() < self._repeat else 1
        copies = []
        for number in range(count):
            delay_s = LONGEST_DELAY_S * chance() ** 3  # Most delays are short.
            is_delayed = chance() < self._delay or number > 0  # A repeat always is.
            copies.append((delay_s if is_delayed else 0.0, frame))
        return copies

    def clock_of(self, node: str, now_s: float) -> float:
        return self._offsets_s[node] + now_s * self._rates[node]

    def true_time(self, node: str, clock_s: float) -> float:
        return (clock_s - self._offsets_s[node]) / self._rates[node] + 1e-9

    def step_clock(self, node: str) -> None:
        """Set the node's clock at random. It must be down, since a process's clock is monotonic."""
        self._offsets_s[node] = self._dice.uniform(0, 7200)

    def crashes(self, node: Node) -> bool:
        if crashed := self.raging and self._dice.random() < self._crash:
            self.on_crash(node.name)
        return crashed
