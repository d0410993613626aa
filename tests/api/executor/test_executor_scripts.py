"""An Executor's function finds its own script in `__main__`, as a forked worker would."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.system

TRAINING = """
import argparse, dataclasses, functools, multiprocessing, os, sys
from dataclasses import dataclass
from multiprocessing import Pool

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

import gpubus

SCALE = 3

@dataclass
class Config:
    lr: float

@dataclass
class Batch:
    total: int

class Squares(Dataset):
    @functools.cached_property
    def size(self):
        return 4
    def __len__(self):
        return self.size
    def __getitem__(self, n):
        return square(n)

def square(n):
    return SCALE * n * n

def collate(rows):
    return Batch(sum(rows))

def train(config):
    torch.backends.cudnn.benchmark = True
    torch.save({"config": config}, "model.pt")
    with Pool(2) as pool:
        squares = pool.map(square, range(3))
    batches = list(DataLoader(Squares(), batch_size=2, num_workers=1, collate_fn=collate))
    return torch.load("model.pt", weights_only=False)["config"], squares, batches

def main():
    with gpubus.Executor() as pool:
        print(*pool.submit(train, Config(0.5)).result())
    print(torch.load("model.pt", weights_only=False)["config"] == Config(0.5))

if __name__ == "__main__":
    main()
"""


def output_of(script, machine, *arguments):
    (machine.work / "script.py").write_text(script)
    command = [sys.executable, "script.py", *arguments]
    result = subprocess.run(command, env=machine.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_training_script_saves_its_dataclass_and_uses_workers(shared):
    assert output_of(TRAINING, shared) == [
        "Config(lr=0.5) [0, 3, 12] [Batch(total=3), Batch(total=39)]",
        "True",
    ]


WORKERS = """
import multiprocessing, os, sys
from dataclasses import dataclass
import gpubus

offset = None

@dataclass(slots=True)
class Row:
    value: int

def set_offset(value):
    global offset
    offset = value

def shift(n):
    return Row(n + offset)

def work():
    rows = []
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1, set_offset, [len(method)]) as pool:
            rows += pool.map_async(shift, [100]).get(60)
    return rows, sys.argv[1:], __file__ == os.path.abspath("script.py")

with gpubus.Executor(setup="PATH=%s:$PATH") as pool:
    print(*pool.submit(work).result())
"""


def test_from_a_laptop_workers_of_every_start_method_have_the_scripts_definitions(laptop):
    bare = laptop.lab.board / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    assert output_of(WORKERS % (bare / "bin"), laptop, "--lr=1") == [
        "[Row(value=104), Row(value=105), Row(value=110)] ['--lr=1'] True"
    ]


CHECKPOINTS = """
from __future__ import annotations
import enum, functools, pickle, random, sys, threading, typing
from dataclasses import MISSING, dataclass, fields
from os import environ
from pathlib import Path
from random import random as draw
import gpubus
import plugin

SCALE, LOCK, HUGE = 2, threading.Lock(), bytes(10**7)

class Kind(enum.Enum):
    SMALL = 1

class Base:
    def bigger(self):
        return Model()

class Model(Base):
    @dataclass
    class Shape:
        kind: Kind
        folder: Path | None = None
    def __call__(self, n):
        return SCALE * fibonacci(n)
    def unused(self):
        return LOCK, HUGE

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def schedule(step):
    return step / SCALE

class Diverged(Exception):
    pass

def evaluate(checkpoint):
    base, shape, schedule = pickle.loads(checkpoint)
    return base.bigger()(10), shape, schedule(1)

def build(name):
    return globals()[name](10)

@dataclass
class Options:
    folder: Path

def hints():
    return typing.get_type_hints(Options)["folder"].__name__, fields(Options)[0].default is MISSING

def surroundings():
    random.seed(1)
    return round(draw(), 3), "GPUBUS_JOB_ID" in environ, "plugin" in sys.modules

def diverge():
    raise Diverged(Kind.SMALL)

with gpubus.Executor() as pool:
    checkpoint = pickle.dumps((Base(), Model.Shape(Kind.SMALL), schedule))
    before = Model.Shape.__init__
    calls = [(evaluate, checkpoint), (build, "fibonacci"), (hints,), (surroundings,), (diverge,)]
    *futures, failed = [pool.submit(*call) for call in calls]
    for future in futures:
        print(future.result())
    print(type(failed.exception()) is Diverged, Model.Shape.__init__ is before)
"""


def test_a_function_finds_what_its_script_has_and_it_does_not_name(shared):
    (shared.work / "plugin.py").touch()
    assert output_of(CHECKPOINTS, shared) == [
        "(110, Model.Shape(kind=<Kind.SMALL: 1>, folder=None), 0.5)",
        "55",
        "('Path', True)",
        "(0.134, True, True)",
        "True True",
    ]


NOTEBOOK = """
import linecache, sys, types
notebook = sys.modules["__main__"] = types.ModuleType("__main__")
for number, cell in enumerate(%r):
    name = f"<cell {number}>"
    linecache.cache[name] = (0, None, cell.splitlines(True), name)
    exec(compile(cell, name, "exec"), vars(notebook))
"""
CELLS = [
    "import gpubus, multiprocessing, typing\npool = gpubus.Executor()",
    "class Row(typing.NamedTuple):\n    value: int",
    "def double(n):\n    return Row(2 * n)",
    "def work():\n    with multiprocessing.Pool(1) as workers:\n"
    "        return workers.map(double, [1])",
    "print(pool.submit(work).result())",
    "def double(n):\n    return Row(20 * n)",
    "(row,) = pool.submit(work).result()\nprint(row, type(row) is Row)",
]


def test_a_notebook_sends_its_cells_as_they_now_stand(shared):
    assert output_of(NOTEBOOK % CELLS, shared) == ["[Row(value=2)]", "Row(value=20) True"]


SECRETS = """
import os, sys
import gpubus
import only_here

TOKEN = "hunter2"

def upload():
    return only_here.upload(TOKEN)

def peek():
    script = sys.modules["__main__"]
    return callable(script.upload), hasattr(script, "TOKEN")

os.remove("only_here.py")
with gpubus.Executor() as pool:
    print(pool.submit(peek).result())
"""


def test_the_scripts_other_functions_bring_neither_their_secrets_nor_their_imports(shared):
    (shared.work / "only_here.py").touch()
    assert output_of(SECRETS, shared) == ["(True, False)"]
