"""Numbers each membership of an elastic gang. It has no socket or clock.

A rank says: `hello`, `beat`, `ready` for a new membership, `put` a key for the others, `ask`
whether its membership is still the current one, and `leave`.
It hears: `members`; `put`; `current`; `wanted`, when a newcomer waits; `broken`, when a member has
gone or given up on this membership; `over`, when the run is; and `excluded`.
"""

from dataclasses import dataclass
from math import inf
from typing import Any

Message = dict[str, Any]
FIRST_WAIT_S = 10.0  # After the latest arrival. A rank that is later still joins the running gang.
STALL_S = 1800.0  # For a rank that is alive and does not come.
PROTOCOL = 1


@dataclass
class _Rank:
    timeout_s: float
    heard_s: float
    is_ready: bool = False
    is_done: bool = False


class Rendezvous:
    def __init__(self, first_ranks: int) -> None:
        self.outbox: list[tuple[int, Message]] = []
        self._first_ranks, self._first_at_s = first_ranks, inf
        self._ranks: dict[int, _Rank] = {}
        self._members: list[int] = []
        self._number = self._arrivals = self._dropped = 0
        self._is_broken = False
        self._ending: Message | None = None
        self._stalled_at_s = inf

    def on_message(self, rank: int, message: Message, now_s: float) -> None:
        if message["say"] == "hello":
            self._on_hello(rank, message, now_s)
        if (known := self._ranks.get(rank)) is None:
            return
        known.heard_s = now_s
        is_current = rank in self._members and message.get("number") == self._number
        match message["say"]:
            case "ready":
                self._on_ready(rank, known, message, now_s)
            case "put" if is_current:
                self._tell_members(message)
            case "ask":
                self.outbox.append((rank, {"say": "current", "yes": is_current}))
            case "leave":
                self._remove(rank)
        self.keep_time(now_s)

    def on_gone(self, rank: int, now_s: float) -> None:
        self._drop(rank, "its connection closed")
        self.keep_time(now_s)

    def keep_time(self, now_s: float) -> None:
        for rank, each in list(self._ranks.items()):
            if now_s - each.heard_s >= each.timeout_s:
                self._drop(rank, f"it was silent for {each.timeout_s:g} s")
            elif now_s - self._stalled_at_s >= each.timeout_s and not each.is_ready:
                self._drop(rank, "it never came to an averaging")
        if self._ending or not all(self._ranks[rank].is_ready for rank in self._members):
            return
        if self._number and all(self._ranks[rank].is_done for rank in self._members):
            self._end()
        elif self._number or self._arrivals >= self._first_ranks or now_s >= self._first_at_s:
            self._form()

    def _on_hello(self, rank: int, hello: Message, now_s: float) -> None:
        if self._ending:
            self.outbox.append((rank, self._ending))
        elif hello["protocol"] != PROTOCOL:
            why = "its gpubus and its rendezvous host's are of different releases"
            self.outbox.append((rank, {"say": "excluded", "why": why}))
        else:
            self._ranks[rank] = _Rank(float(hello["timeout_s"]), now_s, is_ready=True)
            self._arrivals, self._first_at_s = self._arrivals + 1, now_s + FIRST_WAIT_S
            self._tell_members({"say": "wanted"})

    def _on_ready(self, rank: int, known: _Rank, ready: Message, now_s: float) -> None:
        known.is_ready, known.is_done = True, bool(ready["is_done"])
        self._stalled_at_s = min(self._stalled_at_s, now_s + STALL_S * (not ready["has_stalled"]))
        if ready["has_failed"]:
            self._break()

    def _form(self) -> None:
        if self._ranks:
            self._members, self._is_broken, self._stalled_at_s = sorted(self._ranks), False, inf
            self._number += 1
            for each in self._ranks.values():
                each.is_ready = each.is_done = False
            self._tell_members({"say": "members", "ranks": self._members, "dropped": self._dropped})

    def _end(self) -> None:
        """With no members left, the model has gone with them."""
        self._ending = {"say": "over", "ranks": self._members}
        self.outbox += [(rank, self._ending) for rank in self._ranks]
        self._ranks, self._members = {}, []

    def _drop(self, rank: int, why: str) -> None:
        if rank in self._ranks:
            self.outbox.append((rank, {"say": "excluded", "why": why}))
            is_a_member = rank in self._members
            self._remove(rank)
            self._dropped += is_a_member
            if is_a_member:
                self._break()

    def _remove(self, rank: int) -> None:
        del self._ranks[rank]
        self._members = [member for member in self._members if member != rank]

    def _break(self) -> None:
        if not self._is_broken:
            self._is_broken = True
            self._tell_members({"say": "broken"})

    def _tell_members(self, message: Message) -> None:
        self.outbox += [(rank, {**message, "number": self._number}) for rank in self._members]
