"""Decides what becomes of a workspace once its attempt has ended, and carries that out.

resumable   a later attempt may go on there, so every file stays as it is
trimmed     the job is over, so only what it wrote stays
removed     the job wrote nothing, or the lease only built its environment
"""

import contextlib
from typing import Literal, NamedTuple

from gpubus.messages.outcomes import Outcome, Outputs
from gpubus.services.host.records import LeaseRecord
from gpubus.services.host.workshop.files.workspace import Survey, Workspace


class Fate(NamedTuple):
    kind: Literal["resumable", "trimmed", "removed"]
    outputs: Outputs | None
    survey: Survey


def decide(workspace: Workspace, lease: LeaseRecord, outcome: Outcome) -> Fate:
    """Count the outputs, and record what must be on disk before the end is known. This blocks."""
    survey = workspace.survey()
    if lease.is_build:  # An installer's leavings are nobody's outputs.
        return Fate("removed", None, survey)
    sizes = [each.entry.size for each in survey.outputs if each.entry.kind != "folder"]
    outputs = None
    if sizes or workspace.has_unreadable_parts:
        outputs = Outputs(files=len(sizes), size_bytes=sum(sizes))
    # Only the scheduler knows whether the job will resume. A gang may, even if this rank has
    # succeeded.
    may_resume = lease.resumable and bool(lease.gang or lease.verdict or not outcome.is_success())
    has_left_a_mark = bool(outputs or survey.written or survey.deleted)
    has_written_files = any(each.entry.kind != "folder" for each in survey.written)
    is_resumable = may_resume and (has_left_a_mark or lease.has_sources)
    if not (is_resumable or outputs or has_written_files or survey.deleted):
        return Fate("removed", outputs, survey)
    with contextlib.suppress(OSError):
        if not outputs:
            workspace.no_outputs.touch()
        if not is_resumable:
            workspace.note_deleted(survey)
    return Fate("resumable" if is_resumable else "trimmed", outputs, survey)


def trim(workspace: Workspace, lease: LeaseRecord, survey: Survey) -> None:
    """Trim the workspace, but for any checkpoint's files, whose copy may not be over."""
    plan = lease.checkpoint
    with contextlib.suppress(OSError):
        workspace.trim(survey, is_spared=lambda path: plan is not None and plan.matches(path))
