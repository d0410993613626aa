"""Takes chunks in, seals them into snapshots, and hands them to hosts.

To **seal** a snapshot is to check that all its chunks are here, and to record that it uses them.
The scheduler **pins** a sealed snapshot before it accepts a job of it, and that counts as a new
use. `messages/files.py` defines a chunk, a digest and a root. The copy that a host makes of a job's
files is a snapshot too, and belongs to the job's owner.
"""

from gpubus.messages import files, trees
from gpubus.messages.files import CHUNK_BYTES, SnapshotId
from gpubus.messages.frames import Ack, Frame, Refused
from gpubus.messages.members import is_name, member_of
from gpubus.messages.records import Malformed
from gpubus.model.effects import Effects, answer
from gpubus.model.quota import JOB_FILES, over_quota
from gpubus.services.store.changes import ChunkAdded, Discarded, Quotas, Sealed, Shelf
from gpubus.services.store.cleanup import Cleaner
from gpubus.services.store.sealing import Sealer

_UPLOADS = (files.AskRoom, files.FindMissing, files.PutChunks, files.Seal)
DISK_FULL = Refused(
    message="the Store's disk is nearly full, so it takes no more files.\n"
    "Free some with `gpubus prune` or `gpubus data remove`, or on the head's disk."
)
# One message for both cases, so that nobody can learn whether another user has a private set.
_NO_DATA = Refused(
    message="a data set of the job is not shared with you, or that version has been removed.\n"
    "`gpubus data list` shows the sets. Submit the command afresh to get the newest version."
)
_GONE = Refused(
    message="the job's snapshot has been pruned from the Store, "
    "or was lost when the head was restored.\n"
    "Run it with today's code: `gpubus rerun ID --current`. Or submit its command afresh."
)


class Snapshots:
    def __init__(self, quotas: Quotas, shelf: Shelf, cleaner: Cleaner) -> None:
        self._quotas = quotas
        self._shelf = shelf
        self._cleaner = cleaner
        self._sealer = Sealer(shelf, cleaner)
        self._used_bytes: dict[str, int] = {}  # By user, with what this batch has added.

    def end_batch(self, now_s: float) -> Effects:
        self._used_bytes.clear()
        return self._sealer.check_a_share(now_s)

    def on_request(self, frame: Frame, now_s: float) -> Effects:
        user = _whose_files(frame)
        if not is_name(user) and isinstance(frame.body, _UPLOADS):
            return answer(frame, Refused(message="the upload names no valid user.", blame="input"))
        match frame.body:
            case files.AskRoom():
                room = files.Room(
                    snapshot_bytes=self._most_bytes(frame),
                    quota_bytes=self._quotas.quota_bytes,
                    used_bytes=self._used_by(user),
                )
                return answer(frame, room)
            case files.FindMissing(digests=digests):
                asked = trees.split(digests)
                found = self._shelf.sizes_of(user, asked)
                missing = [digest for digest in asked if digest not in found]
                return answer(frame, files.Missing(digests=b"".join(missing)))
            case files.PutChunks(chunks=chunks):
                return self._put(frame, user, chunks, now_s)
            case files.Seal(root=root):
                return self._seal(frame, SnapshotId(user=user, root=root))
            case files.Pin() as pin:
                return self._pin(frame, pin, now_s)
            case files.Discard(snapshots=snapshots):
                self._cleaner.free_unwanted()
                effects = answer(frame, Ack())
                effects.persist.append(Discarded(snapshots))
                return effects
            case files.GetChunks(user=owner, digests=digests):
                return answer(frame, self._get(owner, digests))
        return Effects()

    def _pin(self, frame: Frame, pin: files.Pin, now_s: float) -> Effects:
        snapshot = pin.snapshot
        if not self._shelf.is_sealed(snapshot):
            return answer(frame, _NO_DATA if pin.for_user else _GONE)
        if pin.for_user not in ("", snapshot.user) and not self._shelf.is_shared(snapshot):
            return answer(frame, _NO_DATA)
        self._cleaner.spare(snapshot)
        effects = answer(frame, Ack())
        effects.persist.append(Sealed(snapshot, (), now_s))
        return effects

    def _most_bytes(self, frame: Frame) -> int:
        """Return how large a snapshot the sender may seal. Only the quota limits a host's copy."""
        return self._quotas.quota_bytes if frame.role == "host" else self._quotas.snapshot_bytes

    def _used_by(self, user: str) -> int:
        if user not in self._used_bytes:
            self._used_bytes[user] = self._shelf.used_bytes(user)
        return self._used_bytes[user]

    def _put(self, frame: Frame, user: str, chunks: tuple[bytes, ...], now_s: float) -> Effects:
        if any(not 0 < len(chunk) <= CHUNK_BYTES for chunk in chunks):
            return answer(
                frame, Refused(message=f"a chunk has 1 to {CHUNK_BYTES:,} bytes.", blame="input")
            )
        named = {trees.digest(chunk): chunk for chunk in chunks}
        found = self._shelf.sizes_of(user, list(named))
        new = {digest: chunk for digest, chunk in named.items() if digest not in found}
        size = sum(map(len, new.values()))
        used = self._used_by(user)
        if used + size > self._quotas.quota_bytes:
            thing = JOB_FILES if frame.role == "host" else "the upload"
            message = over_quota(size, used, self._quotas.quota_bytes, thing)
            return answer(frame, Refused(message=message))
        if size > self._shelf.room_bytes():
            return answer(frame, DISK_FULL)
        self._used_bytes[user] += size
        effects = answer(frame, Ack())
        effects.persist += [
            ChunkAdded(user=user, digest=digest, data=data, at=now_s)
            for digest, data in new.items()
        ]
        return effects

    def _seal(self, frame: Frame, snapshot: SnapshotId) -> Effects:
        try:
            self._sealer.on_seal(frame, snapshot, self._most_bytes(frame))
        except Malformed as error:
            thing = JOB_FILES if frame.role == "host" else "the snapshot"
            message = f"the Store refused {thing}: {error}."
            return answer(frame, Refused(message=message, blame="input"))
        return Effects()

    def _get(self, user: str, digests: bytes) -> files.Chunks | Refused:
        chunks = self._shelf.chunks(user, trees.split(digests), CHUNK_BYTES)
        if None in chunks:
            return Refused(
                message="the Store no longer has all of its files: they were pruned, "
                "or the head was restored from a copy that lacked them."
            )
        return files.Chunks(chunks=tuple(filter(None, chunks)))


def _whose_files(frame: Frame) -> str:
    """Return the user that a request is about. Only a host may name another than itself."""
    if frame.role == "host" and isinstance(frame.body, _UPLOADS):
        return frame.body.user
    return member_of(frame.src)
