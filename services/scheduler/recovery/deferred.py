"""Keeps the frames that the scheduler cannot judge yet, so that none has to wait for a resend."""

from collections.abc import Callable
from typing import NamedTuple

from gpubus.messages.asking import UpdateJobs
from gpubus.messages.frames import Frame, JobDone, JobRequest, JobStart

MOST_FRAMES = 10_000  # Whatever must arrive is resent, so the rest can be dropped.
KEEP_S = 3.0  # A sender that has not repeated a frame for so long has given up on it.


class _Kept(NamedTuple):
    frame: Frame
    came_s: float
    repeated_s: float


class DeferredFrames:
    """One copy of each frame, in the order in which they first came."""

    def __init__(self) -> None:
        self._kept: dict[object, _Kept] = {}

    def __bool__(self) -> bool:
        return bool(self._kept)

    def add(self, frame: Frame, now_s: float) -> None:
        body = frame.body
        number = body.number if isinstance(body, JobStart | JobDone) else None
        key = (frame.src, type(body), frame.ref if frame.role != "host" else number)
        earlier = self._kept.get(key)
        if earlier and earlier.frame.ref and isinstance(body, JobRequest):
            # The first copy stays, since its age says more than a resend's.
            self._kept[key] = earlier._replace(repeated_s=now_s)
        elif earlier or len(self._kept) < MOST_FRAMES:
            self._kept[key] = _Kept(frame, came_s=now_s, repeated_s=now_s)

    def take(self, must_wait: Callable[[Frame], bool], now_s: float) -> list[Frame]:
        """Return the frames that need wait no longer, and forget the stale ones."""
        frames = []
        for key, kept in list(self._kept.items()):
            if now_s > kept.repeated_s + KEEP_S:
                del self._kept[key]
            elif not must_wait(kept.frame):
                del self._kept[key]
                frames.append(_older_by(kept.frame, now_s - kept.came_s))
        return frames


def _older_by(frame: Frame, waited_s: float) -> Frame:
    body = frame.body
    if isinstance(body, JobDone | UpdateJobs) or (isinstance(body, JobRequest) and body.age_s):
        return frame._replace(body=body._replace(age_s=body.age_s + waited_s))
    return frame
