"""When a trial deals a fault on purpose: just as a move or a pause is under way.

Those take a few seconds, so the faults that are dealt at random times would seldom hit one.
"""

from random import Random

from gpubus.model.events import Event

AMBUSH_SHARE = 0.4  # So many of the steps of moves and pauses are followed by a fault.
LONGEST_DELAY_S = 4.0


def is_in_a_move_or_a_pause(event: Event) -> bool:
    if event["event"] == "job_preempted":
        return event.get("cause") in ("move", "pause")
    return event["event"] in ("move_begun", "job_moved")


def some_ambush_delay_s(dice: Random) -> float:
    return LONGEST_DELAY_S * dice.random() ** 3
