"""Turns a function call into a job, and the job's result back into a value or an exception.

The job runs job_scripts/call.py. That script, a copy of cloudpickle and the pickled call all travel
in the job's environment, so the host's Python needs nothing installed.
"""

import ast
import base64
import io
import json
import linecache
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from gpubus.api.executor.picklers import CallPickler, script_globals
from gpubus.api.executor.script_context import describe_script, pack_spares, path_for_job
from gpubus.api.submit.batch import Batch, describe_job_script, with_any_python
from gpubus.api.submit.options import JobOptions
from gpubus.model.errors import GpubusError, InputError
from gpubus.model.job_scripts import CALL, command_for
from gpubus.model.units import format_size

MAX_INLINE_BYTES = 2**16  # A larger call is sent when its job starts.
MAX_CALL_BYTES = 2**31


class CallJob(NamedTuple):
    """One call, ready to be submitted."""

    batch: Batch
    to_send: bytes  # The pickled call, if it is too large for the job's environment. Else empty.


class RemoteTraceback(Exception):
    """The cause of an exception that a job raised, so that Python prints both tracebacks."""


def describe_call(
    function: Callable[..., object],
    arguments: tuple[object, ...],
    keywords: Mapping[str, object],
    options: JobOptions,
    root: Path | None = None,
) -> CallJob:
    """Pickle the call, and describe its job. Raise InputError if the call cannot be sent.

    `root` is the folder that the `root` option, or the project's default for it, comes to.
    """
    name = str(getattr(getattr(function, "func", function), "__name__", "call"))[:100]
    try:
        call, pickler = _pickled((function, arguments, keywords), root)
    except Exception as error:
        raise InputError(
            f"{name}, or something that it uses or is given, cannot be pickled: {error}.\n"
            "Make that object inside the function."
        ) from error
    if len(call) > MAX_CALL_BYTES:
        raise InputError(
            f"the call of {name} takes {format_size(len(call))}, and the limit is 2 GiB.\n"
            "Have the function load its data from a file."
        )
    is_inline = len(call) <= MAX_INLINE_BYTES
    info = {
        "python": "{}.{}".format(*sys.version_info),
        "path": _own_path(root),
        "pickler": (cloudpickle.__version__, _pickler_source()),
        "call": base64.b85encode(call).decode() if is_inline else "",
        "size": len(call),
    }
    named: JobOptions = {**options, "name": options.get("name") or name}
    variables = {"GPUBUS_PARCEL": json.dumps(info), "GPUBUS_SPARES": pack_spares(pickler)}
    batch = describe_job_script(CALL, command_for(CALL, sys.executable), variables, named)
    spec = batch.specs[0]
    if spec.requirements or spec.setup or spec.image:  # Each of those has a Python of its own.
        batch = batch._replace(specs=[with_any_python(spec)])
    return CallJob(batch._replace(runs_our_python=True), b"" if is_inline else call)


def unpack_result(result: bytes, job_id: int) -> tuple[Any, BaseException | None]:
    """Return the function's value and None, or else None and the exception that it raised."""
    pickled, trace = pickle.loads(result)  # Only an exception comes with a traceback.
    if not trace:
        try:
            return pickle.loads(pickled), None
        except Exception as why:
            return None, GpubusError(f"job {job_id}: its result cannot be unpickled here: {why}")
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = GpubusError(f"job {job_id}: {trace.splitlines()[-1]}")
    error.__cause__ = RemoteTraceback(f"in job {job_id}:\n{trace.rstrip()}")
    return None, error


def _pickled(call: object, root: Path | None) -> tuple[bytes, CallPickler]:
    """Return a call as `job_scripts/call.py` reads it, and the pickler, which knows what it uses.

    The first pickle describes the script. The rest share one memo: the call, and then the script's
    definitions by name, up to an empty lot.
    """
    data = io.BytesIO()
    pickler = CallPickler(data)
    pickler.dump(call)
    named: set[str] = set()
    while True:  # The class around a nested one may bring more definitions with it.
        names = sorted(pickler.definitions - named)
        pickler.dump({name: script_globals()[name] for name in names})
        if not names:
            break
        named.update(names)
    sources = {name: linecache.getlines(name) for name in pickler.files}
    script = {
        **describe_script(pickler, root),
        "sources": zlib.compress(json.dumps(sources).encode()),
    }
    return pickle.dumps(script) + data.getbuffer(), pickler


def _own_path(root: Path | None) -> list[str]:
    """Return the entries of `sys.path` that hold the caller's own modules, as the job sees them."""
    prefixes = (sys.prefix, sys.base_prefix)
    paths = (Path(os.path.abspath(each)) for each in sys.path if isinstance(each, str))
    return [
        path_for_job(str(path), root)
        for path in paths
        if not any(map(path.is_relative_to, prefixes)) and not path.name.endswith("-packages")
    ]


@cache
def _pickler_source() -> str:
    """Return cloudpickle's source, packed small, since every job's environment has a copy."""
    tree = ast.parse(Path(cloudpickle.cloudpickle.__file__).read_bytes())
    for node in ast.walk(tree):
        if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            continue
        if ast.get_docstring(node):
            node.body[0] = ast.Pass()
    return base64.b85encode(zlib.compress(ast.unparse(tree).encode(), 9)).decode()
