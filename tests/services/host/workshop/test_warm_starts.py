import os
import resource
import signal
import subprocess
import sys

import pytest

from gpubus.services.host.machine_limits import usable_cpus
from support.cluster import ROOT
from support.waiting import alive, until

pytestmark = pytest.mark.system

SELF_PORTRAIT = """
import atexit, os, signal, sys, threading, time
print(__name__, sys.argv, sys.path, os.getcwd(), globals().get("__file__"))
print(sorted(item for item in os.environ.items() if item[0].startswith(("MINE", "ONLY_", "CUDA_"))))
print([signal.getsignal(n) for n in (1, 2, 10, 13, 15, 17)], signal.pthread_sigmask(0, []))
print(repr(sys.stdin.read()), sorted(os.listdir("/proc/self/fd")), os.umask(0))
sys.stdout.reconfigure(encoding="utf-8")
print(sys.stdout.seekable(), sys.stderr.seekable())
unclosed = open("unclosed", "w")
unclosed.write("flushed at exit")
atexit.register(print, "atexit ran")
threading.Thread(target=lambda: (time.sleep(0.1), print("thread joined"))).start()
raise ValueError("the end")
"""
IS_WARM = "import sys; print('torch._dynamo' in sys.modules)"


def last_job(cluster):
    return cluster.json("jobs", "--all")[-1]


@pytest.mark.parametrize(
    "how", [["job.py"], ["-u", "-m", "job"], ["-c", SELF_PORTRAIT]], ids=lambda a: a[0]
)
def test_a_warm_job_cannot_tell_that_it_was_forked(shared, how):
    (shared.work / "job.py").write_text(SELF_PORTRAIT)
    seen = {}
    for start, flags in (("cold", []), ("warm", ["--warm"])):
        result = shared.gpubus(
            "run", *flags, "--env", "MINE=1", "--", "python", *how, "a b", b"\xff"
        )
        seen[start] = (result.returncode, result.stdout, result.stderr)
        assert last_job(shared)["start"] == start
        assert (shared.work / "unclosed").read_text() == "flushed at exit"
    assert seen["warm"] == seen["cold"]
    assert seen["warm"][1].endswith(b"thread joined\natexit ran\n")


def test_warm_jobs_have_torch_loaded_and_seeds_of_their_own(shared):
    numbers = "torch.rand(1).item(), numpy.random.rand(), random.random()"
    draw = f"{IS_WARM}; import torch, numpy, random; print({numbers})"
    runs = [shared.ok("run", "--warm", "--", "python", "-c", draw).stdout.split() for _ in range(2)]
    assert [words[0] for words in runs] == [b"True", b"True"]
    assert len({number for words in runs for number in words[1:]}) == 6


def test_a_warm_job_has_its_own_number_of_threads(shared):
    counts = (
        "import os, threadpoolctl, torch;"
        "pools = [pool['num_threads'] for pool in threadpoolctl.threadpool_info()];"
        "print(*{torch.get_num_threads(), int(os.environ['MKL_NUM_THREADS']), *pools})"
    )
    for cpus in range(min(usable_cpus(), 2), 0, -1):
        result = shared.ok("run", "--warm", "--cpus", cpus, "--", "python", "-c", counts)
        assert (result.stdout, result.stderr) == (b"%d\n" % cpus, "")


def test_a_variable_that_torch_reads_at_import_gets_a_template_of_its_own(shared):
    command = (
        "--",
        "python",
        "-c",
        f"{IS_WARM}; print(sys.flags.optimize)",
    )
    outputs = [
        shared.ok("run", "--warm", *env, *command).stdout.split()
        for env in ([], ["--env", "PYTHONOPTIMIZE=1"])
    ]
    assert outputs == [[b"True", b"0"], [b"True", b"1"]]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["echo"], "only a python command"),
        (["python", "-O", "-c", "pass"], "no interpreter option"),
        (["python", "uses_own_numpy.py"], "its own numpy.py"),
    ],
)
def test_a_job_that_a_fork_would_change_starts_cold_and_show_says_why(shared, command, words):
    (shared.work / "numpy.py").write_text("MINE = True")
    (shared.work / "uses_own_numpy.py").write_text("from numpy import MINE")
    assert words in shared.ok("run", "--warm", "--", *command).stderr
    job = last_job(shared)
    assert job["start"] == "cold" and words in job["start_reason"]


def test_another_interpreter_is_used_as_it_is_and_changes_to_it_are_noticed(shared):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    command = ("run", "--warm", "--", "other/bin/python", "-c", "import sys; print(sys.prefix)")

    def start():
        assert shared.ok(*command).stdout == bytes(shared.work / "other") + b"\n"
        return last_job(shared)["start_reason"] or "warm"

    assert "cannot import torch" in start()
    (site,) = shared.work.glob("other/lib/*/site-packages")
    (site / "borrowed.pth").write_text(next(p for p in sys.path if p.endswith("site-packages")))
    assert start() == "warm"
    (site / "newly_installed.py").touch()
    assert "packages changed" in start()


def test_a_warm_job_can_use_dataloader_workers_and_spawned_processes(shared):
    (shared.work / "job.py").write_text(
        "import multiprocessing, torch\n"
        "def double(n): return 2 * n\n"
        "if __name__ == '__main__':\n"
        "    print(sum(torch.utils.data.DataLoader(range(10), num_workers=2)).item())\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(pool.map(double, [21]))\n"
    )
    assert shared.ok("run", "--warm", "--", "python", "job.py").stdout == b"45\n[42]\n"


def test_a_job_cancelled_while_its_template_loads_never_starts(shared, client):
    touch = [sys.executable, "-c", "open('ran', 'a').write('x')"]
    options = {"warm": True, "env": {"TORCH_ANOTHER_TEMPLATE": "1"}}
    job = client.submit(touch, **options)
    job.cancel()
    assert (job.wait().state, job.wait().started_at) == ("cancelled", None)
    assert client.submit(touch, **options).wait().start == "warm"
    assert (shared.work / "ran").read_text() == "x"


def test_a_warm_job_outlives_the_daemon_and_its_hidden_child_does_not_outlive_its_keeper(cluster):
    hide = (
        "import os, time\n"
        "if not os.fork():\n"
        "    os.setsid()\n"
        "    if os.fork(): os._exit(0)\n"
        "    print(os.getpid(), file=open('ready', 'w'), flush=True)\n"
        "time.sleep(600)"
    )
    job_id = cluster.submit("--warm", "--", "python", "-c", hide)
    hidden = int(cluster.until_file("ready"))
    cluster.crash("box")
    assert alive(hidden) and cluster.show(job_id)["start"] == "warm"
    os.kill(cluster.keeper_of(job_id), signal.SIGKILL)
    assert cluster.wait(job_id)["state"] == "failed"
    assert not alive(hidden)
    until(lambda: cluster.json("hosts")[0]["free_slots"] == 4)


def test_the_example_never_falls_back_to_the_cpu_on_a_real_gpu(blank, driver):
    driver.card()
    for command in (
        [ROOT / "examples/digits.py", "--epochs", "1"],
        ["-m", "gpubus.train.synthetic", "--budget", "0"],
    ):
        result = blank.gpubus("run", "--warm", "--", "python", *command)
        on_cuda = result.returncode == 0 and b"cuda" in result.stdout
        assert on_cuda or "CUDA" in result.stderr or "NVIDIA" in result.stderr
        assert b"cpu" not in result.stdout


def test_what_an_interpreters_wrapper_exports_reaches_the_job(shared):
    wrapper = shared.work / "python"
    wrapper.write_text(f'#!/bin/sh\nexport NEW=1 PATH=/wrapped:$PATH\nexec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    show = f"{IS_WARM}; import os; print(os.environ['NEW'], os.environ['PATH'].split(':')[0])"
    assert shared.ok("run", "--warm", "--", "./python", "-c", show).stdout == b"True\n1 /wrapped\n"


def test_an_interpreter_whose_path_is_not_utf_8_does_not_stop_the_host(shared):
    os.mkdir(b"caf\xe9")
    os.symlink(os.path.realpath(sys.executable).encode(), b"caf\xe9/python")
    assert shared.ok("run", "--warm", "--", b"caf\xe9/python", "-c", "print(1)").stdout == b"1\n"
    assert "crashed" not in shared.log_text()


def test_a_spawned_child_can_return_an_instance_of_the_scripts_own_class(shared):
    (shared.work / "job.py").write_text(
        "import multiprocessing\n"
        "class Score:\n"
        "    pass\n"
        "def score(): return Score()\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(type(pool.apply_async(score).get(30)) is Score)\n"
    )
    assert shared.ok("run", "--warm", "--", "python", "job.py").stdout == b"True\n"


def test_a_warm_job_counts_its_own_gpus_and_has_its_submitters_limits(shared):
    """This stand-in remembers its count at import, as torch does before 2.4."""
    (shared.work / "old/torch").mkdir(parents=True)
    (shared.work / "old/torch/_dynamo.py").write_text("import torch; torch.cuda.device_count()")
    (shared.work / "old/torch/__init__.py").write_text(
        "import functools, os, types\n"
        "@functools.lru_cache(1)\n"
        "def count(): return len(os.environ.get('GPUBUS_GPUS', '0,1,2,3').split(','))\n"
        "cuda = types.SimpleNamespace(device_count=count, is_initialized=bool)\n"
        "default_generator = types.SimpleNamespace(seed=int)\n"
        "set_num_threads = int\n"
    )
    show = (
        f"{IS_WARM}; import resource, torch;"
        "print(torch.cuda.device_count(), resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    )
    command = (
        "run",
        "--warm",
        "--env",
        f"PYTHONPATH={shared.work}/old",
        "--",
        "python",
        "-c",
        show,
    )
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    result = shared.ok(
        *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (321, hard))
    )
    assert result.stdout == b"True\n1 321\n"


@pytest.mark.parametrize("confined", [[], ["--env", "GPUBUS_CONFINE=1"]], ids=["free", "confined"])
def test_a_command_in_a_warm_job_has_the_jobs_variables(shared, confined):
    show = "import os; print(sorted(os.environ.items()))"
    waits = f"{show}; import time; time.sleep(600)"
    job_id = shared.submit("--warm", *confined, "--", sys.executable, "-c", waits)
    jobs_own = until(lambda: shared.ok("logs", job_id).stdout, 180)

    assert shared.ok("exec", job_id, "--", sys.executable, "-c", show).stdout == jobs_own
    assert shared.show(job_id)["start"] == "warm"
