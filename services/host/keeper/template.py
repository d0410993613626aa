"""A warm template: imports torch once, never touches CUDA, and forks keepers on request.

Each request is one byte on stdin, with the new keeper's socket attached.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
from typing import NoReturn

from .serve import Keeper, Launcher
from .threads import blas_setters
from .warm import Forker, Preloaded, path_stamps

# torch._dynamo too, or the first optimizer step spends seconds importing it.
MODULES = ("torch", "torch._dynamo")
# Makes any is_available() during the imports ask NVML, which a fork survives, and not CUDA.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def main(host_folder: str) -> None:
    requests = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    preloaded = _preload()
    with contextlib.suppress(OSError):  # Retired already: it still serves what it was sent.
        requests.sendall(b"!" if preloaded.fault else b".")
    fork_keepers(requests, host_folder, Forker(preloaded))


def fork_keepers(requests: socket.socket, host_folder: str, launcher: Launcher) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while link := _next_link(requests):
        if os.fork() == 0:
            requests.close()
            os.setsid()
            Keeper(link, host_folder, launcher).serve()
            os._exit(0)
        os.close(link)
    os._exit(0)  # Unloading torch takes a long time, and serves nobody.


def _next_link(requests: socket.socket) -> int | None:
    try:
        _, fds, _, _ = socket.recv_fds(requests, 1, 1)
    except OSError:
        return None
    return fds[0] if fds else None


def _preload() -> Preloaded:
    had_check, fds_before = _NVML_CHECK in os.environ, _open_fds()
    fault = None
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        for name in MODULES:
            importlib.import_module(name)
        if sys.modules["torch"].cuda.is_initialized() or _holds_cuda():
            fault = "importing torch started CUDA, which does not survive a fork"
    except Exception as error:
        fault = f"{sys.executable} cannot import torch: {error}"[:300]
    if not had_check:
        del os.environ[_NVML_CHECK]
    gc.freeze()  # Or each fork's first collection would copy every page.
    return Preloaded(
        fault=fault,
        fds=_open_fds() - fds_before,
        path_stamps=path_stamps(),
        blas_setters=blas_setters(),
    )


def _open_fds() -> set[int]:
    names = os.listdir("/proc/self/fd")  # The listing's own descriptor is closed by now.
    return {int(name) for name in names if os.path.lexists(f"/proc/self/fd/{name}")}


def _holds_cuda() -> bool:
    return any(os.readlink(f"/proc/self/fd/{fd}") == "/dev/nvidia-uvm" for fd in _open_fds())
