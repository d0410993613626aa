"""What a workshop makes of the file in GPUBUS_METRICS, whatever a job puts there."""

import json
import math
import os

import pytest

from gpubus.messages.specs import Git
from gpubus.services.host.workshop.files import metrics
from gpubus.services.host.workshop.files.metrics import MetricsReader
from support.waiting import eventually
from support.workshopbench import HOLD, WorkshopBench


@pytest.fixture
async def shop(tmp_path):
    shop = WorkshopBench(tmp_path)
    yield shop
    await shop.close()


def append(folder, data, at=None):
    with open(folder / "metrics", "ab") as file:
        file.write(data)
    if at:
        os.utime(folder / "metrics", (at, at))


def test_only_numbers_in_whole_objects_count(tmp_path):
    reader = MetricsReader(str(tmp_path))
    lines = [
        b'\xef\xbb\xbf{"step": 1, "total": 9, "loss": 2, "ok": true, "name": "x"}\r',
        b"not json",
        b"[1, 2]",
        b'{"deep": ' + b"[" * 50_000,
        b'{"huge": 1, "text": "' + b"x" * metrics.LONGEST_LINE_BYTES + b'"}',
        b'{"step": NaN, "total": -1, "grad": NaN, "\\u001b[2J": 1, "big": 1' + b"0" * 5000 + b"}",
        b'{"loss": 0.',
    ]
    append(tmp_path, b"\n".join(lines))
    read = reader.read()
    values = dict(read.values)
    assert (read.step, read.total) == (1, 9)
    assert math.isnan(values.pop("grad")) and values == {"loss": 2, "big": math.inf}
    append(tmp_path, b"5}")
    assert dict(reader.read(has_ended=True).values)["loss"] == 0.5


def test_names_and_unfinished_lines_are_bounded(tmp_path):
    reader = MetricsReader(str(tmp_path))
    names = {"x" * 101: 0} | {f"m{number}": number for number in range(500)}
    append(tmp_path, json.dumps(names).encode() + b"\n" + b" " * 2**17)
    assert [name for name, _ in reader.read().values] == list(names)[1:101]
    append(tmp_path, b'{"m0": 7}\n{"m1": 8}\n')  # The first is the end of the long line.
    assert reader.read().values[:2] == (("m0", 0), ("m1", 8))
    os.truncate(tmp_path / "metrics", 2**40)
    append(tmp_path, b'\n{"m0": 9}\n')
    assert reader.read().values[0] == ("m0", 9)


def test_a_file_that_is_written_anew_is_read_anew_and_a_pipe_or_a_link_never(tmp_path):
    reader = MetricsReader(str(tmp_path))
    path = tmp_path / "metrics"
    for step in (1, 2):
        path.write_text(f'{{"step": {step}}}\n')
        assert reader.read().step == step
    (tmp_path / "other").write_text('{"step": 3}\n')
    for replace in (os.mkfifo, lambda path: path.symlink_to("other"), os.mkdir):
        path.unlink()
        replace(path)
        assert reader.read().step == 2


def test_the_time_left_of_a_resumed_job_follows_its_recent_pace(tmp_path):
    def left_after(step, at):
        append(tmp_path, b'{"step": %d, "total": 1000}\n' % step)
        reader = MetricsReader(str(tmp_path))  # Each reader is as after a restart.
        reader.clock.on_started(age_s=at)
        return reader.read().left_s

    assert left_after(500, at=1000) is None
    assert left_after(510, at=1010) == pytest.approx(490, rel=0.1)
    for number in range(1, 11):
        left_s = left_after(510 + number, at=1010 + 60 * number)
    assert left_s == pytest.approx(480 * 60, rel=0.1)
    assert left_after(100, at=2000) is None


async def test_metrics_are_posted_as_the_job_runs_and_again_after_a_restart(shop):
    save = """echo '{"step": 3, "loss": 0.5}' >>$GPUBUS_METRICS"""
    lease = shop.start(
        1, f"""trap 'echo {{\\"step\\":4}} >>$GPUBUS_METRICS; exit' TERM; {save}; {HOLD}"""
    )
    for _ in range(2):
        posted = await eventually(lambda: shop.progress(lease).metrics)
        assert (posted.step, posted.values) == (3, (("loss", 0.5),))
        shop.events.clear()
        await shop.restart()
    await eventually(lambda: shop.events)
    last = (await shop.stop(lease)).metrics
    assert (last.step, last.values) == (4, (("loss", 0.5),))


async def test_a_job_is_told_its_commit(shop):
    line = "echo $GPUBUS_GIT_COMMIT $GPUBUS_GIT_DIRTY >told"
    outcome = await shop.run(1, line, git=Git(commit="abc", dirty=False))
    assert shop.contents(1) == {"told": "abc 0\n"} and outcome.metrics is None


def test_a_folder_in_the_files_place_uses_up_no_descriptors(tmp_path):
    reader = MetricsReader(str(tmp_path))
    before = len(os.listdir("/proc/self/fd"))
    for number in range(50):
        (tmp_path / f"metrics/{number}").mkdir(parents=True)
        assert reader.read(has_ended=True) is None
    assert len(os.listdir("/proc/self/fd")) < before + 25
