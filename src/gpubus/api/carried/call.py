"""Makes an Executor's call, and leaves what came of it in the lease's folder."""

from __future__ import annotations

import base64
import importlib.machinery
import importlib.util
import io
import json
import linecache
import os
import pickle
import socket
import sys
import traceback
import types
import zlib
from typing import Any

PATIENCE_S = 600


def receive(folder: str, size: int) -> bytes:
    """A large call comes from its submitter, in pieces that each say where they go."""
    data = bytearray()
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/line")
        door.listen()
        door.settimeout(PATIENCE_S)
        while len(data) < size:
            try:
                line = door.accept()[0]
            except OSError:
                sys.exit("error: this call is large, and its Executor is not there to send it.")
            try:
                with line, line.makefile("rb") as stream:
                    piece = stream.read(int.from_bytes(stream.read(4), "big"))
                    if int.from_bytes(piece[:8], "big") == len(data):
                        data += piece[8:]
                    line.sendall(len(data).to_bytes(8, "big"))
            except OSError:  # It will come again.
                pass
    return bytes(data)


def pickler(version: str, packed: str) -> Any:
    """The submitter's cloudpickle, from the copy that came along if it is not installed here."""
    try:
        package = importlib.import_module("cloudpickle")
    except ImportError:
        spec = importlib.machinery.ModuleSpec("cloudpickle", None, is_package=True)
        package = sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
    if getattr(package, "__version__", None) == version:
        return package
    module = sys.modules["cloudpickle.cloudpickle"] = types.ModuleType("cloudpickle.cloudpickle")
    exec(zlib.decompress(base64.b85decode(packed)), vars(module))
    for name, value in {**vars(module), "__version__": version}.items():
        vars(package).setdefault(name, value)
    return module


def attempt(call: bytes, cloudpickle: Any) -> tuple[bytes, str]:
    """The pickled result, or else the pickled exception with its traceback."""
    try:
        function, arguments, keywords = pickle.load(pickles := io.BytesIO(call))
        for name, lines in json.loads(zlib.decompress(pickle.load(pickles))).items():
            linecache.cache[name] = (0, None, lines, name)
        return cloudpickle.dumps(function(*arguments, **keywords)), ""
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # Less this one.
        text = "".join(traceback.format_exception(type(error), error, frames))
        print(text, end="", file=sys.stderr)
        try:
            return cloudpickle.dumps(error), text
        except Exception:
            return b"", text


def main() -> int:
    parcel, here = json.loads(os.environ.pop("GPUBUS_PARCEL")), "{}.{}".format(*sys.version_info)
    if not (folder := os.environ.get("GPUBUS_LEASE_FOLDER")):
        print("error: this host's gpubus is too old for an Executor. Upgrade it.", file=sys.stderr)
        return 2  # Not 0 or 1, so that it is not asked for a result.
    if parcel["python"] != here:
        sys.exit(
            f"error: the call is from Python {parcel['python']}, and {sys.executable} is {here}. "
            "Give the Executor a setup line that activates the same version."
        )
    sys.path[:0] = map(os.path.abspath, parcel["path"])
    cloudpickle = pickler(*parcel["pickler"])
    call = base64.b85decode(parcel["call"]) or receive(folder, parcel["size"])
    value, trace = attempt(call, cloudpickle)
    with open(f"{folder}/.result", "wb") as file:
        pickle.dump((value, trace), file, protocol=4)
    os.rename(file.name, f"{folder}/result.0")
    return 1 if trace else 0


if __name__ == "__main__":
    sys.exit(main())
