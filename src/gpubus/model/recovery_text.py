"""Sentences that tell an admin how the head has recovered from a rollback."""

from gpubus.messages.recovery import RecoveryReport
from gpubus.model.text import some_of
from gpubus.model.units import counted

_CAUSES = {
    "restore": "The head was restored from a backup.",
    "takeover": "The head was taken over from the standby's copy.",
    "salvage": "The head's journal was salvaged.",
    "new journal": "The head's journal was lost, and an empty one took its place.",
    "copied back": "The head found that its journal had been replaced by an older copy.",
}


def needs_attention(report: RecoveryReport) -> bool:
    """Return whether the recovery still keeps any job from starting."""
    return report.is_asking or report.held > 0


def recovery_lines(report: RecoveryReport) -> list[str]:
    """Return what happened, what the head has learned, and what is left to do."""
    lines = [_CAUSES[report.rollback.cause]]
    if report.is_asking:
        return [*lines, "It starts no job until its hosts have told it what they ran."]
    lines.append(
        f"Its hosts told it of {counted(report.adopted, 'job')} that had started, "
        f"and {report.ended:,} that had ended."
    )
    if report.lost:
        fact = f"Lost: at least {counted(report.lost, 'job')} that no host has told of."
        if report.unreached:
            hosts = some_of(report.unreached)
            lines.append(f"{fact} One that ran on {hosts} comes back with its host.")
        else:
            lines.append(f"{fact} Their owners must submit them again.")
    if report.unreached:
        lines.append(f"Not heard from yet: {some_of(report.unreached)}.")
    if report.too_old:
        lines.append(f"Too old to keep a history of their jobs: {some_of(report.too_old)}.")
    if report.forgetful:
        lines.append(f"Missing part of their history: {some_of(report.forgetful)}.")
    if report.held:
        lines.append(
            f"Held, in case of having run already: {counted(report.held, 'job')}. "
            "`gpubus jobs` says why, and `gpubus release ID` runs one all the same."
        )
    return lines
