"""Plays a job's output to the host's reader, in a time that the test makes up."""

from gpubus.messages.outcomes import Metrics
from gpubus.services.host.workshop.progress.log_reader import LogReader

UP = "\x1b[A"


def bar(count, total, title="", *, unit="it", after="", is_nested=False):
    """Return one drawing of a bar, as tqdm writes it."""
    title = f"{title}: " if title else ""
    rate = f"?{unit}/s" if count == 0 else f" 1.25s/{unit}" if count % 2 else f"15.64{unit}/s"
    drawn = (
        f"\r{title}{100 * count // total:3}%|██▎   | {count}/{total} [00:01<00:03, {rate}{after}]"
    )
    return f"\n{drawn}{UP}" if is_nested else drawn


class PlayedLog:
    """A job's two logs, which a LogReader looks at every `look_every_s` of the job's age."""

    def __init__(self, folder, look_every_s=1.0):
        self.age_s = 0.0
        self.seen = []  # What each look concluded.
        self._folder = folder
        self._look_every_s = look_every_s
        self._look_at_s = look_every_s
        self._clocks = {"stdout": _Clock(), "stderr": _Clock()}
        self._unwritten = {"stdout": [], "stderr": []}
        self.restart_host()

    def restart_host(self):
        self._reader = LogReader(str(self._folder), self._clocks)

    def out(self, text, after_s=0.0):
        self._write("stdout", text, after_s)

    def err(self, text, after_s=0.0):
        self._write("stderr", text, after_s)

    def look(self, *, has_ended=False) -> Metrics:
        for stream, texts in self._unwritten.items():
            with open(self._folder / f"{stream}.0", "ab") as file:
                file.write("".join(texts).encode())
            texts.clear()
        estimates = self._reader.read(has_ended=has_ended)
        self.seen.append(estimates.metrics if estimates else Metrics())
        return self.seen[-1]

    def paces(self):
        return [each.steps_per_s for each in self.seen if each.steps_per_s]

    def totals(self):
        return {each.total for each in self.seen if each.total}

    def _write(self, stream, text, after_s):
        self.age_s += after_s
        if self.age_s >= self._look_at_s:
            self.look()
            self._look_at_s = self.age_s + self._look_every_s
        self._unwritten[stream].append(text)
        self._clocks[stream].written_s = self.age_s


class _Clock:
    written_s = 0.0

    def on_write(self, modified_at):
        return self.written_s
