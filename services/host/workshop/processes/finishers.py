"""Reads the note in which a rank of an elastic gang says who saw the training to its end."""

import os

from gpubus.home.folders import open_file
from gpubus.messages.limits import MAX_ELASTIC_LEASES
from gpubus.model.elastic import FINISHERS_FILE
from gpubus.services.host.workshop.files.layout import jobs_part_of

LONGEST_NOTE_BYTES = 8 * MAX_ELASTIC_LEASES


def read_finishers(lease_folder: str) -> tuple[int, ...]:
    """Return the ranks that the note names, or none if there is no whole note.

    The job wrote the file, so it may hold anything, and need not be a regular file.
    """
    try:
        fd = open_file(os.fsencode(f"{jobs_part_of(lease_folder)}/{FINISHERS_FILE}"))
        try:
            note = os.read(fd, LONGEST_NOTE_BYTES)
        finally:
            os.close(fd)
        ranks = tuple(int(word) for word in note.split())
    except (OSError, ValueError):
        return ()
    is_whole = note.endswith(b"\n") and all(0 <= rank < MAX_ELASTIC_LEASES for rank in ranks)
    return ranks if is_whole else ()
