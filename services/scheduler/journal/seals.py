"""Seals what hosts keep for the scheduler, so that a host can neither make it up nor change it."""

import hashlib
import hmac
from typing import TypeVar

from gpubus.messages.records import Malformed, Record, pack, unpack
from gpubus.messages.recovery import Sealed

R = TypeVar("R", bound=Record)
_SEAL_BYTES = 16


class Seals:
    """Makes and checks seals with a key of its own, which it derives from the scheduler's."""

    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"gpubus seals 1", hashlib.sha256)

    def seal(self, record: Record, version: int) -> Sealed:
        packed = pack(record)
        seal = self._seal_of(f"{type(record).__name__} {version}", packed)
        return Sealed(version=version, packed=packed, seal=seal)

    def open(self, kind: type[R], sealed: Sealed) -> R | None:
        """Return the record, or None if this scheduler's key did not seal it as that kind."""
        return self.open_bytes(
            kind, f"{kind.__name__} {sealed.version}", sealed.seal + sealed.packed
        )

    def seal_bytes(self, packed: bytes, purpose: str) -> bytes:
        """Return a packed record with a seal before it, which holds only for that purpose."""
        return self._seal_of(purpose, packed) + packed

    def open_bytes(self, kind: type[R], purpose: str, sealed: bytes) -> R | None:
        packed = sealed[_SEAL_BYTES:]
        if not hmac.compare_digest(sealed[:_SEAL_BYTES], self._seal_of(purpose, packed)):
            return None
        try:
            return unpack(kind, packed)
        except Malformed:  # A later release sealed it.
            return None

    def _seal_of(self, purpose: str, packed: bytes) -> bytes:
        return hmac.digest(self._key, purpose.encode() + b"\0" + packed, "sha256")[:_SEAL_BYTES]
