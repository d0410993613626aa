"""A warm start: a fork of the template becomes what `python ARGS` would have been."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import importlib
import importlib.machinery
import os
import runpy
import signal
import site
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from . import landlock, ulimits
from .protocol import TOKEN_LENGTH, TOKEN_VARIABLE, LaunchSpec
from .serve import HANDLED_SIGNALS
from .stdin import StdinFeeder
from .threads import set_threads


class Preloaded(NamedTuple):
    """What importing torch did to the template."""

    fault: str | None
    fds: set[int]
    path_stamps: list[int | None]
    blas_setters: list[Any]


def path_stamps() -> list[int | None]:
    """Installing or upgrading a package changes the folder that holds it."""
    folders = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return [os.stat(folder).st_mtime_ns if os.path.exists(folder) else None for folder in folders]


class Forker:
    """Starts jobs whose argv is `python` and then SCRIPT, `-m` MODULE or `-c` CODE."""

    warm = True

    def __init__(self, preloaded: Preloaded) -> None:
        self._preloaded = preloaded

    def fault(self) -> str | None:
        if path_stamps() != self._preloaded.path_stamps:
            return "packages changed since the warm process started"
        return self._preloaded.fault

    def objection(self, spec: LaunchSpec) -> str | None:
        if not os.access(spec.cwd, os.X_OK):
            return "its working directory cannot be entered"
        target = os.path.join(spec.cwd, spec.argv[1])
        if spec.argv[1] not in (b"-m", b"-c") and not _is_script(target):
            return "its script is not a readable .py file"
        if spec.shared_environment and sys.prefix != spec.shared_environment:
            return "its Python is not that of its environment"
        return _shadowing(_first_path(spec))

    def launch(
        self,
        spec: LaunchSpec,
        feeder: StdinFeeder | None,
        stdout: int,
        stderr: int,
        when_confined: Callable[[], None],
    ) -> int:
        # Blocked, so that a prompt cancel cannot reach the child while it has our handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
        try:
            pid = os.fork()
        except OSError:
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            raise
        if pid == 0:
            try:
                self._become_job(spec, feeder, stdout, stderr, when_confined)
            except Exception as error:  # It must never fall back into the keeper's loop.
                os.write(2, f"gpubus: the warm start failed: {error}\n".encode())
                os._exit(126)
            _run_main(spec)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        return pid

    def _become_job(
        self,
        spec: LaunchSpec,
        feeder: StdinFeeder | None,
        stdout: int,
        stderr: int,
        when_confined: Callable[[], None],
    ) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in HANDLED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if feeder:
            feeder.become_stdin()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        if spec.rules:
            landlock.enter(landlock.make_ruleset(spec.rules))
            when_confined()
        for fd in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2} - self._preloaded.fds:
            with contextlib.suppress(OSError):
                os.close(fd)
        os.chdir(spec.cwd)
        os.umask(spec.umask)
        ulimits.apply(ulimits.changes_for(spec.ulimits))
        _stamp_token(spec.env[TOKEN_VARIABLE.encode()])
        os.environb.update(spec.env)  # The rest is the template's, as starting Python left it.
        if spec.threads > 1:  # Its template has one.
            set_threads(spec.threads, self._preloaded.blas_setters)
        if spec.own_environment and spec.shared_environment:
            _add_own_environment(spec.own_environment, spec.shared_environment, spec.argv[0])
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, "" if spec.argv[1] == b"-c" else _first_path(spec))
        importlib.invalidate_caches()
        _forget_gpu_count()
        sys.modules["torch"].default_generator.seed()  # `random` reseeds itself after a fork.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        if process := sys.modules.get("multiprocessing.process"):
            process.current_process().authkey = os.urandom(32)
            vars(process)["ORIGINAL_DIR"] = os.getcwd()


def _add_own_environment(own: str, shared: str, program: bytes) -> None:
    """Put the job's projects before the shared packages, as a start of its own Python would.

    The job's own environment is a virtual one, or else the folder that PYTHONUSERBASE names.
    """
    packages = "/lib/python{}.{}/site-packages".format(*sys.version_info)
    first_shared = sys.path.index(shared + packages)
    shared_paths = sys.path[first_shared:]
    del sys.path[first_shared:]
    if os.path.exists(f"{own}/pyvenv.cfg"):
        sys.prefix = sys.exec_prefix = own
        sys.executable = f"{own}/bin/{os.fsdecode(os.path.basename(program))}"
        site.PREFIXES = [own]
        if spawn := sys.modules.get("multiprocessing.spawn"):
            spawn.set_executable(sys.executable)
    else:
        site.USER_BASE = own
        site.USER_SITE = own + packages
    site.addsitedir(own + packages)
    sys.path += [path for path in shared_paths if path not in sys.path]


def _forget_gpu_count() -> None:
    """Make torch count the job's own GPUs. Before 2.4 it remembers what the template counted."""
    device_count = sys.modules["torch"].cuda.device_count
    if hasattr(device_count, "cache_clear"):
        device_count.cache_clear()


def _is_script(path: bytes) -> bool:
    if path.endswith((b".pyc", b".pyz", b".zip")):
        return False
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _first_path(spec: LaunchSpec) -> str:
    """Return the folder that Python puts first on sys.path."""
    if spec.argv[1] in (b"-m", b"-c"):
        return os.fsdecode(spec.cwd)
    return os.fsdecode(os.path.dirname(os.path.realpath(os.path.join(spec.cwd, spec.argv[1]))))


def _shadowing(folder: str) -> str | None:
    """Return an objection if a cold start would import the job's own module for a preloaded one."""
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            name = entry.removesuffix(".py")
            if name not in sys.modules or name in ("__main__", *sys.builtin_module_names):
                continue
            path = os.path.join(folder, entry, *(["__init__.py"] if name == entry else []))
            if os.path.isfile(path) and path != getattr(sys.modules[name], "__file__", None):
                return f"its own {entry} would hide the preloaded module {name}"
    return None


def _stamp_token(token: bytes) -> None:
    """Put the lease's token where /proc/PID/environ reads, which setenv does not."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    placeholder = getenv(TOKEN_VARIABLE.encode())
    if placeholder and len(token) == len(ctypes.string_at(placeholder)) == TOKEN_LENGTH:
        ctypes.memmove(placeholder, token, TOKEN_LENGTH)


def _run_main(spec: LaunchSpec) -> NoReturn:
    """Run the job, and leave by SystemExit, so that threads are joined and files are flushed."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    # multiprocessing made this alias when the template imported it. A spawned child's objects
    # come back under that name.
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    arguments = [os.fsdecode(argument) for argument in spec.argv]
    vars(sys)["orig_argv"] = arguments
    _, target, *rest = arguments
    try:
        if target == "-m":
            sys.argv = ["-m", *rest[1:]]
            runpy._run_module_as_main(rest[0])  # type: ignore[attr-defined]  # As python -m does.
        elif target == "-c":
            sys.argv = ["-c", *rest[1:]]
            exec(compile(rest[0], "<string>", "exec", dont_inherit=True), vars(main))
        else:
            sys.argv = [target, *rest]
            path = main.__file__ = os.path.join(os.getcwd(), target)
            loader = main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None
    raise SystemExit(0)
