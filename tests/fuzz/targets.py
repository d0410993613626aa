"""Each parser, with a maker of input for it and what must hold of anything that it accepts."""

import base64
import bz2
import gzip
import hashlib
import io
import lzma
import os
import tempfile
import zipfile
from collections.abc import Callable
from functools import cache
from math import isfinite
from pathlib import Path
from random import Random
from typing import Annotated, Literal, NamedTuple, get_args, get_origin

import msgpack

from fuzz import file_targets
from fuzz.mutations import damaged, reshaped
from gpubus.api.submit.sweeps import array_indexes
from gpubus.cluster.membership import tokens
from gpubus.messages.bundles import bundled, frames_in
from gpubus.messages.codec import BadFrame, decode, encode
from gpubus.messages.frames import Body, Frame
from gpubus.messages.limits import MAX_DURATION_S, MAX_RANGES, MAX_SWEEP_JOBS
from gpubus.messages.records import Malformed
from gpubus.model.errors import InputError
from gpubus.model.ranges import merged
from gpubus.model.units import format_duration, format_size, parse_duration, parse_size
from gpubus.services.client.ids import format_ids, parse_ids
from gpubus.sim.replay.speeds_file import read_speeds
from gpubus.sim.traces.files import read_trace

TOKEN = [1, "cluster", "host", "box", 10, "tcp://127.0.0.1:15000", bytes(32), bytes(range(32))]
TRACES = [
    b"submit,duration,gpus,estimate,user\n0,1500.5,1,2000,ann\n3600,1m30s,8,,bob\n4e3,1:00:00,2,5,\n",
    b'submit_h;duration (min);gpus\n0;"1.500,5";1\n1,5;90;0,5\n',
    b"timestamp,start,end\n2024-02-01 13:00:00,2024-02-01T13:05:00+01:00,2024-02-01T14:00:00Z\n",
    b'submit\tduration\n13/02/2024 1:05 PM\t5\n"Feb 14, 2024 10:00 CEST"\t6\n20240215\t7\n',
    b"submit  duration  gpus\n------- --------- ----\n0       10        1\n5       20        2\n",
    b"JobID|User|State|Submit|Start|Elapsed|Timelimit|AllocTRES\n"
    b"7|ann|FAILED|2024-02-01T00:00:00|2024-02-01T00:00:09|1-00:00:01|UNLIMITED|gres/gpu=2\n"
    b"8|bob|COMPLETED|2024-02-01T00:01:00|2024-02-01T00:01:00|05:30|10:00|gres/gpu:t4=1\n",
    b"submit,duration,gpus,gpu_milli,gpu_type,gpu_memory\n0,9,1,460,T4|V100,24G\n1,9,0.5,,,70\n",
    b"; SWF\n1 0 5 100 4 -1 -1 4 200 -1 1 3 1 1 1 1 -1 -1\n"
    b"2 9 0 50 2 -1 -1 -1 -1 -1 1 4 1 1 1 1 0 0\n",
]


class Target(NamedTuple):
    make: Callable[[Random], bytes]
    read: Callable[[bytes], None]
    clean_error: type[Exception] = InputError


def _example(kind):
    """A value of that type, with every optional part filled in."""
    origin, args = get_origin(kind), get_args(kind)
    if hasattr(kind, "__struct_fields__"):
        return kind(**{name: _example(of) for name, of in kind.__annotations__.items()})
    if origin is Annotated:
        return _example(args[0])
    if origin is tuple:
        return (_example(args[0]),) * 2
    if origin is dict:
        return {_example(args[0]): _example(args[1])}
    if args:
        return args[0] if origin is Literal else _example(args[0])
    return {str: "text", bytes: b"data"}.get(kind) or kind(1)


@cache
def _frames():
    return [
        encode(Frame(src="a", role="user", dst="b", body=_example(body), path=(10,)))
        for body in get_args(Body)
    ]


def _make_frame(dice):
    (data,) = bundled(dice.choices(_frames(), k=dice.choice((1, 1, 1, 3))))
    if dice.random() < 0.5:
        return damaged(dice, data)
    return msgpack.packb(reshaped(dice, msgpack.unpackb(data)))


def _read_frame(data):
    for frame in map(decode, frames_in(data)):
        assert decode(encode(frame)) == frame


def token_of(data):
    """With a good checksum, so that the damage gets past it."""
    whole = data + hashlib.sha256(data).digest()[: tokens.CHECK_BYTES]
    return tokens.PREFIX.encode() + base64.b32encode(whole).rstrip(b"=").lower()


def _make_token(dice):
    good = msgpack.packb(TOKEN)
    match dice.randrange(3):
        case 0:
            return damaged(dice, token_of(good))
        case 1:
            return token_of(damaged(dice, good)[:2000])
    return token_of(msgpack.packb(reshaped(dice, TOKEN)))


def _read_token(data):
    token = tokens.parse_token(os.fsdecode(data))
    assert token.keys() and tokens.parse_token(token.text()) == token


def _read_duration(data):
    seconds = parse_duration(os.fsdecode(data))
    assert 0 <= seconds <= MAX_DURATION_S and format_duration(seconds)


def _read_size(data):
    count = parse_size(os.fsdecode(data))
    assert 0 <= count <= 2**50 and format_size(count)


def _read_array(data):
    assert 0 < len(array_indexes(os.fsdecode(data))) <= MAX_SWEEP_JOBS


def _read_ids(data):
    ranges = parse_ids([os.fsdecode(data)])
    assert len(ranges) <= MAX_RANGES and merged(parse_ids([format_ids(ranges)])) == merged(ranges)


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("trace.csv"), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def _packed_traces():
    text = TRACES[0]
    packed = (gzip.compress(text, mtime=0), lzma.compress(text), bz2.compress(text), zipped(text))
    return [*packed, text.decode().encode("utf-16")]


def _make_trace(dice):
    return damaged(dice, dice.choice(_packed_traces() if dice.random() < 0.2 else TRACES))


def _read_trace(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        for job in read_trace(Path(file.name)).jobs:
            assert isfinite(job.submit_s) and 0 <= job.duration_s <= MAX_DURATION_S and job.gpus > 0
            assert job.estimate_s is None or isfinite(job.estimate_s)


def _read_speeds(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        for row in read_speeds(Path(file.name)).speeds.values():
            assert all(isfinite(speed) and speed > 0 for speed in row.values())


def _from(*examples):
    return lambda dice: damaged(dice, dice.choice(examples))


TARGETS = {
    "frame": Target(_make_frame, _read_frame, BadFrame),
    "token": Target(_make_token, _read_token),
    "duration": Target(_from(b"90", b"1h30m", b"2.5d", b"01:30:00", b"5 ms"), _read_duration),
    "size": Target(_from(b"512M", b"10 GiB", b"1.5tb", b"7"), _read_size),
    "array": Target(_from(b"1-100", b"1,3,5-9", b"0-20:5 7"), _read_array),
    "ids": Target(_from(b"7", b"7-66", b"1,2 9-12\n40"), _read_ids),
    "trace": Target(_make_trace, _read_trace),
    "speeds": Target(_from(b'name,model,speed\n*,V100,1\n"a, b",K80,0.25\n'), _read_speeds),
    "data": Target(file_targets.make_data_tree, file_targets.read_data_tree, Malformed),
    "metrics": Target(_from(*file_targets.METRICS), file_targets.read_metrics),
    "log": Target(_from(*file_targets.LOGS), file_targets.read_log),
    "progress": Target(_from(*file_targets.PROGRESS), file_targets.read_progress),
    "grid": Target(_from(*file_targets.GRIDS), file_targets.read_grid_words),
}
