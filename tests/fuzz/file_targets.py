"""Input for the readers of data sets, metrics, logs and grids, and what must hold of each."""

import os
import tempfile
from math import isfinite
from pathlib import Path

import msgpack

from fuzz.mutations import damaged, reshaped
from gpubus.api.submit.grids import grid_of_words, read_grid, usage_warnings
from gpubus.messages import data_trees, trees
from gpubus.messages.data_trees import FILE, FOLDER, LINK, MORE, PROGRAM, Row
from gpubus.messages.outcomes import Metrics
from gpubus.messages.records import pack, unpack
from gpubus.model import log_numbers
from gpubus.services.host.workshop.progress import metrics_file
from gpubus.services.host.workshop.progress.write_clock import WriteClock
from support.joblogs import PlayedLog, bar

IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # A disk is far slower.
DIGEST = bytes(range(32))
ROWS = [
    Row(FOLDER, 0, b"a", 0, b""),
    Row(FILE, 1, b"b", 5, DIGEST),
    Row(MORE, 0, b"", 7, DIGEST),
    Row(LINK, 1, b"c", 0, b"../d"),
    Row(PROGRAM, 0, b"d", 0, b""),
]
METRICS = [
    b'{"step": 1, "total": 10, "loss": 0.5}\n{"step": 2, "loss": NaN, "note": "x"}\n',
    b'\xef\xbb\xbf{"val/acc": 1e-3, "nested": {"a": [1]}, "done": true}\r\n{"step": 3',
    b"".join(b'{"step": %de-1, "total": 1e9}\n' % step for step in range(8)),
]
LOGS = [
    b"step 250: train loss 1.61, val loss 1.25\nEpoch [1/5], Step [100/600] ppl=4,000.0\n",
    b"[rank 1] {'loss': 0.5, 'epoch': 1.0}\n" + b'{"step": 3, "eval": {"acc": 0.9}}\n',
    b" 40%|\x1b[32m##\x1b[0m| 4/10 [00:01<00:02, 3.1it/s, loss=tensor(0.31)]\r| loss | 1e-3 |\n",
]
PROGRESS = [
    "".join(f"Epoch [{1 + n // 3}/5], Step [{n % 3}/3]\n" for n in range(9)).encode(),
    "".join(f"step {n}0/90 loss=1\n{{'epoch': 0.{n}}}\n" for n in range(9)).encode(),
    "".join(bar(n // 3, 4, "Epochs") + bar(n % 3, 2, is_nested=True) for n in range(9)).encode(),
]
GRIDS = [b"lr=0.1,0.01\0model=a\\,b, c\0{lr} {modle} ${model}", b"opt.beta-1=1\0{ opt.beta_1:.2f }"]


def make_data_tree(dice):
    """Return a part, an index and a root in one array. One of them is damaged."""
    writer = data_trees.TreeWriter()
    chunks = [chunk for row in ROWS for chunk in writer.add(row)] + writer.finish()
    at = dice.choice((0, 0, 0, 1, 2))
    if dice.random() < 0.5:
        chunks[at] = damaged(dice, chunks[at])
    else:
        chunks[at] = msgpack.packb(reshaped(dice, msgpack.unpackb(chunks[at])))
    return msgpack.packb(chunks)


def read_data_tree(data):
    part, index, root = msgpack.unpackb(data)
    reader = data_trees.TreeReader(data_trees.read_root(root))
    data_trees.read_index(index)
    folders = {b""}
    for path, row in reader.read(part):
        assert trees.stays_inside(path) and os.path.dirname(path) in folders
        if row.kind == FOLDER:
            folders.add(path)
        elif row.kind == LINK:
            target = os.path.normpath(os.path.join(b"/top", os.path.dirname(path), row.content))
            assert (target + b"/").startswith(b"/top/")
    reader.finish()


def read_metrics(data):
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
        clock = WriteClock()
        reader = metrics_file.MetricsReader(folder, clock)
        for quarter in (1, 2, 3, 4):
            clock.on_started(age_s=quarter)
            Path(folder, metrics_file.METRICS_FILE).write_bytes(data[: len(data) * quarter // 4])
            if found := reader.read(has_ended=quarter == 4):
                assert metrics_file.is_within_limits(found.metrics)
                assert unpack(Metrics, pack(found.metrics))


def read_progress(data):
    """Play the data to the host's reader in eight parts, and check all that it would report."""
    text = data.decode(errors="replace")
    with tempfile.TemporaryDirectory(dir=IN_MEMORY) as folder:
        log = PlayedLog(Path(folder))
        for part in range(8):
            log.err(text[len(text) * part // 8 : len(text) * (part + 1) // 8], after_s=1)
        log.look(has_ended=True)
        log.restart_host()
        assert log.look(has_ended=True).total == log.seen[-2].total
    for metrics in log.seen:
        assert unpack(Metrics, pack(metrics)) == metrics
        numbers = (metrics.step, metrics.left_s, metrics.steps_per_s, metrics.first_step_s)
        assert all(number is None or number >= 0 for number in numbers)
        assert (metrics.step or 0) <= (metrics.total or 0)


def read_log(data):
    log = data.decode(errors="replace")
    for numbers in (*log_numbers.numbers_by_line(log), log_numbers.last_numbers(log)):
        assert all(isfinite(count.value) for count in numbers.counters.values())
        assert all(isinstance(value, float) for value in numbers.metrics.values())


def read_grid_words(data):
    """Read the words of `--grid` and then a command, with a zero byte between each two."""
    *words, command = os.fsdecode(data).split("\0")
    grid = read_grid(grid_of_words(words), 1)
    assert all(values and all(values) for values in grid.values())
    usage_warnings(grid, (), command)
