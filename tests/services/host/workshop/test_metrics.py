"""What a workshop makes of the file in GPUBUS_METRICS, whatever a job puts there."""

import json
import math
import os

import pytest

from gpubus.messages.specs import Git
from gpubus.services.host.workshop.progress import metrics_file
from gpubus.services.host.workshop.progress.metrics_file import MetricsReader
from gpubus.services.host.workshop.progress.write_clock import WriteClock
from support.waiting import eventually
from support.workshopbench import FACTS, HOLD, WorkshopBench


@pytest.fixture
async def shop(tmp_path):
    shop = WorkshopBench(tmp_path)
    yield shop
    await shop.close()


def append(folder, data):
    with open(folder / "metrics", "ab") as file:
        file.write(data)


def read_at(folder, age_s):
    """Return what a new reader finds, as after a restart, when the job has run for so long."""
    clock = WriteClock()
    clock.on_started(age_s)
    return MetricsReader(str(folder), clock).read().metrics


def test_only_numbers_in_whole_objects_count(tmp_path):
    reader = MetricsReader(str(tmp_path), WriteClock())
    lines = [
        b'\xef\xbb\xbf{"step": 1, "total": 9, "loss": 2, "ok": true, "name": "x"}\r',
        b"not json",
        b"[1, 2]",
        b'{"deep": ' + b"[" * 50_000,
        b'{"huge": 1, "text": "' + b"x" * metrics_file.LONGEST_LINE_BYTES + b'"}',
        b'{"step": NaN, "total": -1, "grad": NaN, "\\u001b[2J": 1, "big": 1' + b"0" * 5000 + b"}",
        b'{"loss": 0.',
    ]
    append(tmp_path, b"\n".join(lines))
    read = reader.read().metrics
    values = dict(read.values)
    assert (read.step, read.total) == (1, 9)
    assert math.isnan(values.pop("grad")) and values == {"loss": 2, "big": math.inf}
    append(tmp_path, b"5}")
    assert dict(reader.read(has_ended=True).metrics.values)["loss"] == 0.5


def test_names_and_unfinished_lines_are_bounded(tmp_path):
    reader = MetricsReader(str(tmp_path), WriteClock())
    names = {"x" * 101: 0} | {f"m{number}": number for number in range(500)}
    append(tmp_path, json.dumps(names).encode() + b"\n" + b" " * 2**17)
    assert [name for name, _ in reader.read().metrics.values] == list(names)[1:101]
    append(tmp_path, b'{"m0": 7}\n{"m1": 8}\n')  # The first is the end of the long line.
    assert reader.read().metrics.values[:2] == (("m0", 0), ("m1", 8))
    os.truncate(tmp_path / "metrics", 2**40)
    append(tmp_path, b'\n{"m0": 9}\n')
    assert reader.read().metrics.values[0] == ("m0", 9)


def test_a_file_that_is_written_anew_is_read_anew_and_a_pipe_or_a_link_never(tmp_path):
    reader = MetricsReader(str(tmp_path), WriteClock())
    path = tmp_path / "metrics"
    for step in (1, 2):
        path.write_text(f'{{"step": {step}}}\n')
        assert reader.read().metrics.step == step
    (tmp_path / "other").write_text('{"step": 3}\n')
    for replace in (os.mkfifo, lambda path: path.symlink_to("other"), os.mkdir):
        path.unlink()
        replace(path)
        assert reader.read().metrics.step == 2


def test_the_time_left_of_a_resumed_job_follows_its_recent_pace(tmp_path):
    def left_after(step, at):
        append(tmp_path, b'{"step": %d, "total": 1000}\n' % step)
        return read_at(tmp_path, at).left_s

    assert left_after(500, at=1000) is None
    assert left_after(510, at=1010) == pytest.approx(490, rel=0.1)
    for number in range(1, 11):
        left_s = left_after(510 + number, at=1010 + 60 * number)
    assert left_s == pytest.approx(480 * 60, rel=0.1)
    assert left_after(100, at=2000) is None


def test_an_earlier_attempts_steps_in_the_file_are_not_in_the_pace(tmp_path):
    append(tmp_path, b"".join(b'{"step": %d}\n' % step for step in range(5001)))
    read_at(tmp_path, 100)
    for number in range(4):
        append(tmp_path, b'{"step": %d}\n' % (4000 + 50 * number))
        last = read_at(tmp_path, 200 + 100 * number)
    assert (last.steps_per_s, last.first_step_s) == pytest.approx((0.5, 200), rel=0.05)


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


def counting(line):
    return f"n=0; while :; do n=$((n+1)); {line}; sleep 0.05; done"


async def test_a_log_gives_the_pace_and_the_total_unless_the_job_reports_its_steps(shop):
    printing = 'echo "step $n/1000 loss=1"'
    silent = shop.start(1, counting(printing))
    scoring = shop.start(2, counting(f"""{printing}; echo '{{"acc": 2}}' >>$GPUBUS_METRICS"""))
    steps = 'echo "{\\"step\\": $n, \\"total\\": 500}" >>$GPUBUS_METRICS'
    leases = (silent, scoring, shop.start(3, counting(f"{steps}; {printing}")))

    def all_have_a_pace():
        posted = [shop.progress(lease).metrics for lease in leases]
        return all(each and each.steps_per_s and each.left_s for each in posted)

    for _ in range(2):
        await eventually(all_have_a_pace)
        shop.events.clear()
        await shop.restart()
    await eventually(all_have_a_pace)
    last = [(await shop.stop(lease)).metrics for lease in leases]
    assert [(each.total, each.values, each.is_from_log) for each in last] == [
        (1000, (), True),
        (1000, (("acc", 2),), False),
        (500, (), False),
    ]
    assert all(0 < each.steps_per_s < 25 and each.left_s is None for each in last)


async def test_a_log_is_followed_past_its_cap(shop):
    flood = counting('head -c 300000 /dev/zero; printf "\\nstep $n/1000\\n"')
    lease = shop.start(1, flood)
    await eventually(lambda: (posted := shop.progress(lease).metrics) and (posted.step or 0) > 8)
    outcome = await shop.stop(lease)
    assert outcome.stdout_bytes > 2 * FACTS.log_limit_bytes and outcome.metrics.total == 1000


async def test_a_job_that_has_succeeded_is_not_left_part_done(shop):
    steps = counting('echo "step $n/1000"; test -e done && exit')
    lease = shop.start(1, steps)
    await eventually(lambda: (posted := shop.progress(lease).metrics) and posted.steps_per_s)
    (shop.top(1) / "done").touch()
    last = (await shop.ending(lease)).metrics
    assert (last.step, last.total) == (None, None)


async def test_a_job_is_told_its_commit(shop):
    line = "echo $GPUBUS_GIT_COMMIT $GPUBUS_GIT_DIRTY >told"
    outcome = await shop.run(1, line, git=Git(commit="abc", dirty=False))
    assert shop.contents(1) == {"told": "abc 0\n"} and outcome.metrics is None


def test_a_folder_in_the_files_place_uses_up_no_descriptors(tmp_path):
    reader = MetricsReader(str(tmp_path), WriteClock())
    before = len(os.listdir("/proc/self/fd"))
    for number in range(50):
        (tmp_path / f"metrics/{number}").mkdir(parents=True)
        assert reader.read(has_ended=True) is None
    assert len(os.listdir("/proc/self/fd")) < before + 25
