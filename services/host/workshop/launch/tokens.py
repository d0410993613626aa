"""A lease's token: the mark that its job's processes bear in their environment."""

import hashlib

from gpubus.services.host.keeper.protocol import TOKEN_LENGTH


def lease_token(first_ledger: str, number: int) -> str:
    return hashlib.sha256(f"{first_ledger}/{number}".encode()).hexdigest()[:TOKEN_LENGTH]
