"""The fixtures that all tests share.

The GPU tests run on machines that have none of pytest's plugins and no hypothesis, so this file
and the support modules that it imports need only pytest and gpubus's own dependencies.
"""

import os
import signal
from importlib.util import find_spec

import pytest

import gpubus
from support.bench import SchedulerBench
from support.cluster import Cluster
from support.lab import Lab
from support.machines import Site
from support.nvml import Driver, compile_stub
from support.wire import Wire

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# Services and jobs start in other folders, where a relative entry such as `src` would find nothing.
if os.environ.get("PYTHONPATH"):
    entries = os.environ["PYTHONPATH"].split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))

# Under nohup, or in a script's background, these are ignored, and so would be by every command.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

SETTINGS_OF_PLUGINS = {
    "pytest_asyncio": ("asyncio_mode", "asyncio_default_fixture_loop_scope"),
    "pytest_timeout": ("timeout",),
}


def pytest_addoption(parser):
    """Keep pytest from warning about pyproject.toml's settings for a plugin that is not here."""
    for plugin, names in SETTINGS_OF_PLUGINS.items():
        if not find_spec(plugin):
            for name in names:
                parser.addini(name, f"unused without {plugin}")


def pytest_configure(config):
    if not find_spec("pytest_timeout"):
        config.addinivalue_line("markers", "timeout: unused without pytest-timeout")


@pytest.fixture(scope="session", autouse=True)
def witnesses(tmp_path_factory):
    """The folder of all the test clusters' witnesses, which would otherwise pile up in /var/tmp."""
    folder = tmp_path_factory.mktemp("witnesses")
    os.environ["GPUBUS_WITNESS_DIR"] = str(folder)
    return folder


@pytest.fixture
def blank(tmp_path, monkeypatch):
    """A home in which nothing has been started."""
    cluster = Cluster(tmp_path)
    monkeypatch.chdir(cluster.work)
    yield cluster
    cluster.destroy()


@pytest.fixture
def cluster(blank):
    """A running cluster of the test's own, with one host, `box`, of 4 emulated GPUs."""
    blank.configure('[[host]]\nname = "box"\nemulate_gpus = 4\n')
    blank.up()
    return blank


@pytest.fixture
def site():
    """A place for machines made of namespaces, with none in it yet."""
    with Site() as site:
        yield site


@pytest.fixture(scope="module")
def module_config():
    """The configuration of `module_cluster`. A module overrides this to get another host."""
    return '[[host]]\nname = "box"\nemulate_gpus = 4\n'


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory, module_config):
    cluster = Cluster(tmp_path_factory.mktemp("shared"))
    cluster.configure(module_config)
    cluster.up(env={"ONLY_IN_THE_DAEMON": "1", "HONCHO_PROCESS_NAME": "host.1"})
    yield cluster
    cluster.destroy()


@pytest.fixture
def shared(module_cluster, tmp_path, monkeypatch):
    """Like `cluster`, for tests that leave the services alone. It is idle at the start."""
    module_cluster.work = tmp_path
    monkeypatch.chdir(tmp_path)
    yield module_cluster
    if unfinished := [job["id"] for job in module_cluster.json("jobs")]:
        module_cluster.ok("cancel", "--all")
        module_cluster.gpubus("wait", *unfinished)


@pytest.fixture
def client(shared):
    with gpubus.Client(shared.home.state) as client:
        yield client


@pytest.fixture
def lab(tmp_path):
    """A lab of the test's own, whose head has not started."""
    lab = Lab(tmp_path)
    yield lab
    lab.destroy()


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab")).start('[store]\nsnapshot_limit = "64M"')
    lab.host("box")
    lab.user("ann")
    yield lab
    lab.destroy()


@pytest.fixture
def laptop(module_lab, tmp_path, monkeypatch):
    """Ann's, in an empty project. No host is on it, so her jobs are snapshots, run on `box`."""
    laptop = module_lab.machines["ann"]
    laptop.work, laptop.lab = tmp_path / "project", module_lab
    laptop.work.mkdir()
    monkeypatch.chdir(laptop.work)
    return laptop


@pytest.fixture
def wire_to():
    wires = []
    yield lambda cluster: wires.append(Wire(cluster.home)) or wires[-1]
    for wire in wires:
        wire.close()


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return compile_stub(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(blank, nvml_library, tmp_path):
    """A made-up NVIDIA driver, which the `blank` cluster will find."""
    driver = Driver(tmp_path / "driver", nvml_library)
    blank.env.update(driver.env)
    blank.configure('[[host]]\nname = "box"\n')
    return driver


@pytest.fixture
def new_bench(tmp_path):
    return lambda **settings: SchedulerBench(tmp_path / "journal.db", **settings)


@pytest.fixture
def bench(new_bench):
    return new_bench()
