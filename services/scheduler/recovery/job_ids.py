"""Where job ids go on after a rollback. An id that the lost history gave out is never used again.

Hosts keep jobs' folders and logs by id, so a new job with an old id would get the old job's files.
"""

from gpubus.model.ranges import merged
from gpubus.services.scheduler.journal.recovery_records import Mark, RecoveryRecord

ROUND_IDS = 1_000_000
MARGIN_IDS = 500_000  # Far more than can be submitted between two marks.


def last_id_after(record: RecoveryRecord) -> int:
    """Return the last id that the lost history may have used. The next job gets the one after."""
    if record.witnessed_commits is not None:
        return record.highest_id
    rounds, rest = divmod(record.highest_id + MARGIN_IDS, ROUND_IDS)
    # The lost history may have jumped too, in an earlier epoch, and no host may have said so yet.
    return max(rounds + 1 if rest else rounds, record.epoch) * ROUND_IDS - 1


def with_mark(record: RecoveryRecord, mark: Mark) -> RecoveryRecord:
    """Return the record once a mark of the lost history has been heard."""
    if record.witnessed_commits is not None and mark.commits > record.witnessed_commits:
        record = record._replace(witnessed_commits=None)  # The head went on somewhere else.
    record = record._replace(submitted=max(record.submitted, mark.submitted))
    return with_id(record, mark.last_job_id)


def with_id(record: RecoveryRecord, job_id: int) -> RecoveryRecord:
    """Return the record once it is known that the lost history reached this id."""
    if job_id <= record.highest_id:
        return record
    return record._replace(highest_id=job_id, witnessed_commits=None)


def with_ids_skipped(record: RecoveryRecord, last_job_id: int) -> RecoveryRecord:
    """Return the record with the ids after `last_job_id` skipped, as far as they may be taken."""
    if record.report.is_asking:
        submitted = record.submitted
    elif record.highest_id > last_job_id:  # A late host has shown that the first skip fell short.
        submitted = last_job_id - record.unused_ids
    else:
        return record
    last_skipped = last_id_after(record)
    if last_skipped <= last_job_id:
        return record
    skipped = merged([*record.report.skipped, (last_job_id + 1, last_skipped)])
    return record._replace(unused_ids=max(last_skipped - submitted, 0)).with_report(skipped=skipped)
