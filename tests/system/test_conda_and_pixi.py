"""conda's and pixi's environments, from a laptop that has no route to the hosts.

gpu1 is a root host, and gpu2 is an ordinary account's. Ada's jobs are confined on both.
"""

import shlex
import shutil

import pytest

from support.conda_channels import make_channel
from support.five_machines import five_machines
from support.machines import RECORDS
from support.projects import project_files
from support.tools import TOOLS_BIN
from support.wheels import make_wheel

pytestmark = pytest.mark.system

CHANNEL = "/tmp/channel"  # On each machine.
ENVIRONMENT_YML = f"""\
\ufeffname: adas-own
channels:
  - file://{CHANNEL}
  - nodefaults
dependencies:
  - python=3.12
  - greeter=1=0
  - tiny
  - pip:
      - --index-url file://{CHANNEL}/simple
      - -r requirements.txt
      - -e .
variables:
  DEPTH: 3.10
  CUDA_VISIBLE_DEVICES: 7
prefix: /home/ada/miniconda3/envs/adas-own
""".replace("\n", "\r\n")
PIXI_TABLES = f"""
[tool.pixi.workspace]
channels = ["file://{CHANNEL}"]
platforms = ["linux-64", "linux-aarch64"]
conda-pypi-map = {{}}
[tool.pixi.pypi-options]
index-url = "file://{CHANNEL}/simple"
[tool.pixi.dependencies]
python = "3.12.*"
greeter = "1.*"
[tool.pixi.pypi-dependencies]
mine = {{ path = ".", editable = true }}
helper = {{ path = "libs/helper" }}
wheeled = {{ path = "libs/wheeled-1-py3-none-any.whl" }}
[tool.pixi.activation]
scripts = ["activate.sh"]
env = {{ DEPTH = "$FROM_SCRIPT.10" }}
[tool.pixi.tasks]
report = {{ cmd = "python report.py", depends-on = ["name"] }}
name = {{ cmd = "say-name >../name", cwd = "src" }}
"""
REPORT = """
import os, subprocess, mine, small, tiny
print(mine.NAME, small.VERSION, tiny.VERSION, flush=True)
subprocess.run(["greet"])
print(*map(os.getenv, ("DEPTH", "FROM_HOOK", "FROM_PACKAGE", "CUDA_VISIBLE_DEVICES")))
"""
ONLY_GREETER = f"channels: [file://{CHANNEL}, nodefaults]\ndependencies: [greeter=1]\n"
PIXI_TOML = f"""
[workspace]
channels = ["file://{CHANNEL}"]
platforms = ["linux-64", "linux-aarch64"]
[feature.old.dependencies]
greeter = "1.*"
[feature.new.dependencies]
greeter = "2.*"
[feature.new.tasks]
latest = "greet"
[environments]
default = ["old"]
new = ["new"]
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    channel = tmp_path_factory.mktemp("channel")
    make_channel(channel, tmp_path_factory.mktemp("downloads"))
    with five_machines(tools_folder=TOOLS_BIN) as lab:
        lab.platform = next(channel.glob("linux-*")).name
        for machine in (lab.laptop, *lab.hosts):
            shutil.copytree(channel, machine.path(CHANNEL))
            machine.sh(f"chmod -R a+rX {CHANNEL}")
        yield lab


@pytest.fixture
def ada(lab):
    lab.ada.sh("find . -mindepth 1 -delete")
    return lab.ada


def write(account, files):
    for name, text in files.items():
        account.sh(f"mkdir -p $(dirname {name})")
        account.write(name, text)


def lock(lab, manifest, text):
    """Write a manifest for this machine's platform, and have the laptop's pixi lock it."""
    lab.ada.write(manifest, text.replace('"linux-64", "linux-aarch64"', f'"{lab.platform}"'))
    lab.ada.sh("pixi lock && rm -rf .pixi")


def run(ada, file, line, *options):
    return ada.gpubus("run", "--requirements", file, *options, "--", *shlex.split(line))


def environments_on(machine):
    return len(machine.sh("find /home /var/lib -name conda-meta").split())


def two_at_once(lab, host, file, line):
    """Run two jobs with different code, each of which waits for the other. Return their outputs."""
    machine = getattr(lab, host)
    environments_before = environments_on(machine)
    jobs = []
    for name, other in (("first", "second"), ("second", "first")):
        write(lab.ada, {"src/mine/__init__.py": project_files(name)["src/mine/__init__.py"]})
        meet = f"touch {RECORDS}/{name}; until [ -e {RECORDS}/{other} ]; do sleep 0.1; done"
        options = ("--host", host, "--requirements", file, "--shell")
        jobs.append(lab.ada.submit(*options, "--", f"{meet}; {line}"))
    states = [job["state"] for job in lab.ada.wait(*jobs)]
    assert states == ["succeeded", "succeeded"], lab.ada.ok("logs", jobs[0], "--stderr")
    assert environments_on(machine) == environments_before + 1
    machine.sh(f"rm {RECORDS}/first {RECORDS}/second")
    return [lab.ada.ok("logs", job) for job in jobs]


def test_two_jobs_share_a_conda_environment_and_each_has_its_own_code(lab, ada):
    write(ada, project_files("first", dependencies=["tiny", "small"]))
    write(ada, {"environment.yml": ENVIRONMENT_YML, "requirements.txt": "small<2"})
    write(ada, {"report.py": REPORT})
    assert two_at_once(lab, "gpu2", "environment.yml", "say-name; python report.py") == [
        f"{name}\n{name} 1 from conda\ngreeter 1\n3.10 hook in env a b \n"
        for name in ("first", "second")
    ]

    upgrade = f"pip install -q --index-url file://{CHANNEL}/simple small==2; python report.py"
    own = run(ada, "environment.yml", f"sh -c '{upgrade}'", "--host", "gpu2")
    assert own.stdout.startswith("second 2 "), own.stderr
    damage = "sh -c 'touch $CONDA_PREFIX/lib/new || rm -f $CONDA_PREFIX/bin/greet'"
    assert run(ada, "environment.yml", damage, "--host", "gpu2").returncode == 1
    write(ada, {"environment.yml": ENVIRONMENT_YML + "# A comment installs nothing."})
    given = ("--host", "gpu2", "--env", "DEPTH=9", "--env", "folder=mine")
    later = run(ada, "environment.yml", "sh -c 'python report.py; printenv folder'", *given)
    assert later.stdout == "second 1 from conda\ngreeter 1\n9 hook in env a b \nmine\n"
    assert "installing" not in later.stderr


def test_two_jobs_share_a_pixi_environment_and_each_runs_its_own_tasks(lab, ada):
    files = project_files("first", dependencies=["tiny", "small==1"], more=PIXI_TABLES)
    write(ada, files | {"report.py": REPORT, "activate.sh": "export FROM_SCRIPT=3"})
    helper = {"pyproject.toml": '[project]\nname = "helper"\nversion = "1"', "helper.py": ""}
    write(ada, {f"libs/helper/{name}": text for name, text in helper.items()})
    make_wheel(ada.work / "libs", 1, name="wheeled")
    ada.sh("echo import helper, wheeled >>report.py")
    lock(lab, "pyproject.toml", files["pyproject.toml"])
    # The lock still suits, and so the newer packages must not be taken.
    ada.sh('sed -i \'s/"1\\.\\*"/"*"/\' pyproject.toml')
    assert two_at_once(lab, "gpu1", "pixi.lock", "pixi run --locked report; cat name") == [
        f"{name} 1 2\ngreeter 1\n3.10 hook in default a b \n{name}\n"
        for name in ("first", "second")
    ]

    before = set(ada.sh("find .").split())
    ada.sh("echo 'another = \"pixi run name\"' >>pyproject.toml")
    later = run(ada, "pyproject.toml", "pixi run another", "--host", "gpu1")
    assert (later.returncode, "job's requirements" in later.stderr) == (0, False), later.stderr
    new_files = set(ada.sh("find . -name __pycache__ -prune -o -print").split()) - before
    assert (new_files, ada.sh("cat name")) == ({"./name"}, "second\n")


def test_a_job_has_the_pixi_environment_that_its_variable_or_its_command_names(lab, ada):
    lock(lab, "pixi.toml", PIXI_TOML)
    for line, options, version in (
        ("greet", (), 1),
        ("greet", ("--env", "PIXI_ENVIRONMENT_NAME=new"), 2),
        ("pixi run -e new greet", (), 2),
        ("pixi run latest", (), 2),
    ):
        result = run(ada, "pixi.toml", line, "--host", "gpu2", *options)
        assert result.stdout == f"greeter {version}\n", result.stderr
    other = run(ada, "pixi.toml", "sh -c 'pixi run -e new greet'", "--host", "gpu2")
    assert (other.returncode, "--env PIXI_ENVIRONMENT_NAME=new" in other.stderr) == (1, True)


def test_a_failed_build_shows_the_tools_error(lab, ada):
    write(ada, {"environment.yml": ONLY_GREETER.replace("greeter=1", "greeter=1=made_on_a_mac")})
    unsolved = run(ada, "environment.yml", "greet")
    assert "does not exist" in unsolved.stderr
    assert "--from-history" in unsolved.stderr

    lock(lab, "pixi.toml", PIXI_TOML)
    ada.sh("sed -i 's/1\\.\\*/2.*/' pixi.toml")
    stale = run(ada, "pixi.toml", "greet")
    assert "not up-to-date" in stale.stderr
    assert "run `pixi lock`" in stale.stderr
    for result in (unsolved, stale):
        assert (result.returncode, result.stdout) == (1, "")
        assert "its requirements could not be installed" in result.stderr


def test_a_runner_builds_in_place_with_its_own_condarc_and_prune_frees_it_all(lab):
    bob = lab.gpu2.add_account("bob")
    bob.ok("join", lab.admin.invite("--user", "bob", "--vlan", 20))
    bob.write("../.condarc", f"channels: [file://{CHANNEL}]")
    package = f"{CHANNEL}/noarch/greeter-1-0.tar.bz2"
    explicit = f"@EXPLICIT\nfile://{package}#{bob.sh(f'md5sum {package}').split()[0]}\n"
    manifest = PIXI_TOML.replace('"linux-64", "linux-aarch64"', f'"{lab.platform}"')
    write(bob, {"e.yaml": "dependencies: [greeter]", "e.txt": explicit, "pixi.toml": manifest})
    before = bob.sh("find .")
    for file, version in (("e.yaml", 2), ("e.txt", 1), ("pixi.toml", 1)):
        result = run(bob, file, "sh -c 'id -un; greet'", "--in-place")
        assert result.stdout == f"bob\ngreeter {version}\n", result.stderr
    assert bob.sh("find .") == before

    assert len(bob.sh("find ~ -path '*/bin/greet'").split()) > 3
    bob.ok("prune", "--older-than", "0s")
    assert bob.sh("find ~ -name '*greet*'") == ""
