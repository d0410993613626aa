"""The bodies by which a job's owner talks with the job itself: a function call, or a shell."""

from gpubus.messages.tuples import Record


class Relay(Record):
    """For the socket in the lease's folder. It may come twice, so it says where its data goes."""

    job_id: int
    user: str
    number: int
    data: bytes


class Relayed(Record):
    data: bytes | None  # The job's reply. None if it is not listening, or took too long.


class ReadResult(Record):
    """For a part of the file that a function's job leaves. The answer is a LogChunk."""

    job_id: int
    user: str
    number: int
    offset: int


Calls = Relay | Relayed | ReadResult
