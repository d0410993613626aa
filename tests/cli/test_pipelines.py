"""Inputs, data sets, grids, roots and reruns, from a laptop and on a host's own machine."""

import re
import subprocess

import pytest

import gpubus
from support.cluster import ROOT
from support.waiting import until


def queue(machine, line, *options):
    """Submit a shell line, and return the ids as they are printed."""
    return machine.ok("submit", *options, "--shell", "--", line).stdout.decode().strip()


def run(machine, line, *options):
    return machine.gpubus("run", *options, "--shell", "--", line)


def commit(folder):
    identity = ["-c", "user.name=Ann", "-c", "user.email=ann@example.org"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Work"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


@pytest.mark.parametrize("where", ["laptop", "shared"])
@pytest.mark.system
def test_the_readmes_sweep_gives_its_plot_eight_results(where, request):
    machine = request.getfixturevalue(where)
    train = "import sys; seed = sys.argv[2]; open(f'seed-{seed}', 'w'); print(f'loss={seed}')"
    (machine.work / "train.py").write_text(train)
    (machine.work / "plot.py").write_text("import glob; print(len(glob.glob('seed-*')), 'results')")
    (script,) = re.findall("```sh\n(seeds=.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)

    said = subprocess.check_output(["bash", "-ec", script], env=machine.env, cwd=machine.work)

    assert b"8 results" in said.splitlines()
    assert re.findall(rb"succeeded +(\d) +\1 +log", said) == b"1 2 3 4 5 6 7 8".split()


@pytest.mark.system
def test_a_pipeline_passes_its_files_on_and_follows_a_rerun(laptop):
    (laptop.work / "raw").mkdir()
    (laptop.work / "raw/x").write_text("pushed")
    laptop.ok("data", "push", "raw", "--name", "raw")
    (laptop.work / "raw/x").write_text("edited")
    prepare = laptop.ok("submit", "--data", "raw", "--", "cp", "raw/x", "clean")
    assert "left out: raw, since the job has a data set there" in prepare.stderr
    line = "[ {lr}$FIXED != 2 ] && echo $(cat clean) {lr} > score"
    train = queue(laptop, line, "--inputs", prepare.stdout.strip(), "--grid", "lr=1,2")
    first, second = train.split()
    laptop.gpubus("wait", first, second)
    rerun = laptop.ok("rerun", "--sweep", first, "--failed", "--setup", "FIXED=yes; export FIXED")
    assert "--current" in rerun.stderr

    plot = run(laptop, "cat runs/*/score", "--inputs", f"{train}:runs")
    assert plot.stdout == b"pushed 1\npushed 2\n"
    assert f"{int(rerun.stdout)} for {second}" in plot.stderr

    clash = run(laptop, "true", "--inputs", train)
    assert clash.returncode == 2 and "both wrote score" in clash.stderr and ":DIR" in clash.stderr
    assert f"use --inputs {first}" in run(laptop, "true", "--after", first).stderr
    waiting = queue(laptop, "true", "--inputs", first, "--host", "away", "--wait-for-host")
    assert "which unfinished jobs need" in laptop.ok("prune", "--unfetched").stderr
    assert run(laptop, "cat score", "--inputs", first).stdout == b"pushed 1\n"
    laptop.ok("cancel", waiting)
    until(lambda: not laptop.json("prune", "--unfetched")["unfetched"])
    pruned = run(laptop, "true", "--inputs", first)
    assert pruned.returncode == 2 and f"job {first} have been pruned" in pruned.stderr


def test_inputs_that_ran_in_place_are_only_waited_for(shared):
    (shared.work / ".gpubus.toml").write_text('outputs = ["*.pt"]\ncheckpoint = ["c"]')
    first = queue(shared, "echo made > a")
    assert run(shared, "cat a | tee b", "--inputs", first).stdout == b"made\n"
    assert (shared.work / "b").exists()
    for options in ([first, "--snapshot"], [f"{first}:runs"]):
        refused = run(shared, "true", "--inputs", *options)
        assert refused.returncode == 2 and "works in place" in refused.stderr
    nothing = shared.gpubus("fetch", f"{first}-{int(first) + 1}")
    assert nothing.returncode == 2 and nothing.stderr.count("nothing to fetch") == 1


def test_run_says_what_became_of_the_files_on_one_line_each(laptop):
    unmatched = run(laptop, "touch model.pt", "--outputs", "*.tp").stderr
    assert "no file matched --outputs *.tp" in unmatched and "sent" not in unmatched
    odd = run(laptop, "echo hi; touch {k}", "--grid", "k=a\nb").stderr
    assert "k=a\\nb:" in odd and "fetched a\\nb from" in odd
    job_id = re.search(r"from job (\d+)", odd)[1]
    in_the_way = run(laptop, "true", "--inputs", f"{job_id}:a\nb/runs")
    assert in_the_way.returncode == 2 and "a\\nb, and that is a file" in in_the_way.stderr


def test_a_sweeps_run_gives_each_job_a_folder_only_if_their_files_clash(laptop):
    assert run(laptop, "echo {k} > {k}.txt", "--grid", "k=a,b c").returncode == 0
    assert (laptop.work / "b c.txt").read_text() == "b c\n"
    assert "sweep-" in run(laptop, "echo {k} > same", "--grid", "k=a,b").stderr
    assert sorted(path.read_text() for path in laptop.work.glob("sweep-*/*/same")) == ["a\n", "b\n"]
    assert "gpubus fetch" in run(laptop, "touch same", "--no-fetch").stderr
    assert not list(laptop.work.glob("same*"))


def test_with_a_root_the_job_starts_in_its_subfolder_and_fetches_into_the_root(laptop):
    top = laptop.work
    laptop.work = top / "exp"
    laptop.work.mkdir()
    (top / "base").write_text("base\n")
    head = commit(top)
    assert "--root git" in run(laptop, "cat ../base").stderr
    line = "cat ../base > ../copy; echo $GPUBUS_GIT_COMMIT $GPUBUS_GIT_DIRTY > here; touch junk"
    assert run(laptop, line, "--root", "git", "--outputs=here", "--outputs=../copy").returncode == 0
    assert (top / "copy").read_text() == "base\n"
    assert (top / "exp/here").read_text() == f"{head} 0\n"
    assert not (top / "exp/junk").exists()


def test_a_rerun_takes_options_the_old_files_and_the_current_code(laptop, monkeypatch):
    for name, text in {".gitignore": "big", "big": "", "keys.env": "A=1", "code": "old"}.items():
        (laptop.work / name).write_text(text)
    line = "cat code >> steps; cat steps; test -e big && test ! -e keys.env"
    options = {"shell": True, "include": "big", "env_file": "keys.env", "time": "1h"}
    with gpubus.Client(laptop.home.state) as client:
        job = client.submit(line, **options)
        job.wait()
        (laptop.work / "code").write_text("new")
        head = commit(laptop.work)
        monkeypatch.chdir("/")
        both = job.rerun(resume=True, current=True, time="2h")
        result = both.wait()
        assert (result.state, result.time_s, both.logs()) == ("succeeded", 7200, b"oldnew")
        assert result.git == {"commit": head, "dirty": False}
        plain = both.rerun()
        assert (plain.wait().time_s, plain.logs()) == (7200, b"new")
        with pytest.raises(gpubus.InputError, match="add --current"):
            job.rerun(include="other")
        laptop.work.rename(laptop.work.with_name("moved"))
        with pytest.raises(gpubus.InputError, match="no such folder"):
            job.rerun(current=True)


def test_a_rerun_in_place_refuses_what_makes_no_sense(shared):
    job_id = queue(shared, "true")
    shared.wait(job_id)
    for options in (["--array", "1-2"], ["--snapshot"], ["--data", "x"], ["--max-parallel", "2"]):
        refused = shared.gpubus("rerun", job_id, *options)
        assert refused.returncode == 2 and options[0] in refused.stderr
    again = shared.ok("rerun", job_id, "--resume", "--current", "--gpus", "0", "--priority", "3")
    result = shared.wait(int(again.stdout))
    assert (result["state"], result["gpus"], result["priority"]) == ("succeeded", 0, 3)


def test_a_reruns_variables_go_over_the_old_ones(laptop):
    job_id = queue(laptop, "echo $A $B", "--env", "A=old", "--env", "B=old")
    laptop.wait(job_id)
    told = laptop.lab.board / "told"
    again = laptop.ok("rerun", job_id, "--env", "B=new", "--notify", f"echo $B > {told}")
    laptop.wait(int(again.stdout))
    assert laptop.ok("logs", int(again.stdout)).stdout == b"old new\n"
    until(lambda: told.exists() and told.read_text() == "new\n")


def test_a_rerun_takes_its_inputs_from_their_newest_runs_unless_it_names_them(laptop):
    def output_of_rerun(*arguments):
        job_id = int(laptop.ok("rerun", *arguments).stdout.split()[-1])
        laptop.ok("wait", job_id)
        return laptop.ok("logs", job_id).stdout.decode().strip()

    first = queue(laptop, "echo $GPUBUS_JOB_ID > id")
    second = queue(laptop, "cat id", "--inputs", first)
    laptop.ok("wait", second)
    assert output_of_rerun(first, second) == str(int(second) + 1)
    assert output_of_rerun(second, "--inputs", first) == first


def test_a_rerun_keeps_two_runs_of_one_job_that_are_both_its_inputs(laptop):
    first = laptop.shell("echo $SEED > result", "--env", "SEED=1")
    laptop.wait(first)
    second = int(laptop.ok("rerun", first, "--env", "SEED=2").stdout)
    both = laptop.shell("cat runs/*/result | sort", "--inputs", f"{first},{second}:runs")
    laptop.wait(both)
    again = int(laptop.ok("rerun", both).stdout)
    laptop.wait(again)
    assert laptop.ok("logs", again).stdout == b"1\n2\n"
