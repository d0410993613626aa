"""`simulate` with several `--cluster`: the table, the JSON and the page."""

import gc
import json
import re
from pathlib import Path

import pytest

from gpubus.cli.main import main
from gpubus.reports.clusters.words import percent, time_in_words

HOUR_S = 3600
SPEEDS = "name,model,speed\n*,Fast,3\n*,Slow,1\n"
TWO_FAST, FOUR_SLOW = "1x2:Fast", "1x4:Slow"


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    """Yield a function that replays jobs of (submit hour, hours, GPUs), and gives its output."""
    monkeypatch.chdir(tmp_path)
    Path("speeds.csv").write_text(SPEEDS)

    def run(jobs, clusters, *flags, code=0):
        rows = [f"{at * HOUR_S},{hours * HOUR_S},{gpus}\n" for at, hours, gpus in jobs]
        Path("trace.csv").write_text("submit,duration,gpus\n" + "".join(rows))
        specs = [word for spec in clusters for word in ("--cluster", spec)]
        assert main(["simulate", "--trace", "trace.csv", *specs, *flags]) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in flags else " ".join((out + err).split())

    thresholds = gc.get_threshold()  # The command raises them.
    yield run
    gc.set_threshold(*thresholds)


def words_of(page):
    return " ".join(re.sub("<[^>]*>", " ", Path(page).read_text().partition("<body>")[2]).split())


def test_two_fast_gpus_beat_four_slow_ones_and_the_page_opens_by_saying_so(simulate):
    jobs = [(0, 6, 1)] * 4
    said = simulate(jobs, [FOUR_SLOW, TWO_FAST], "--speeds", "speeds.csv", "--out", "out")
    assert "time to finish, on average 6 hours 3 hours" in said
    assert "wait for a GPU, on average no time 1 hour" in said
    assert "Option B (2 x Fast) finishes jobs sooner." in said and "B is 3 hours sooner" in said

    words = words_of("out/comparison.html")
    assert words.startswith("Which GPUs should we buy? Option B (2 x Fast) finishes jobs sooner.")
    assert "Fast 20 minutes" in words  # What an hour's work was taken to need.
    assert not re.search("estimate|JCT|p99|makespan|utilization", words)
    assert not re.search(r"<script|src=|href=|url\(", Path("out/comparison.html").read_text())


def test_the_page_does_not_label_an_options_unnamed_gpus_as_if_they_were_all_of_them(simulate):
    simulate([(0, 1, 1)], ["1x1", "1x1,1x1:K80"], "--out", "out")
    words = words_of("out/comparison.html")
    assert "A: GPUs" in words and "B: other GPUs" in words


def test_each_cluster_has_the_summary_and_the_folder_that_it_would_have_alone(simulate):
    jobs = [(0, 6, 1), (1, 2, 2), (1, 1, 1)]
    both = simulate(jobs, ["1x2", "1x4"], "--json", "--out", "out")
    assert [each.pop("comparison")["rank"] for each in both.values()] == [2, 1]
    assert both == {spec: simulate(jobs, [spec], "--json") for spec in ("1x2", "1x4")}
    assert json.loads(Path("out/B-1x4/summary.json").read_text()) == both["1x4"]


def test_a_cluster_does_not_win_by_leaving_out_the_large_jobs(simulate):
    jobs = [(0, 100, 4), (1, 1, 1), (1, 1, 1)]
    found = simulate(jobs, ["1x1", "1x4"], "--json")
    small, large = (each["comparison"] for each in found.values())
    assert small["own_jobs"]["mean_jct_s"] < large["own_jobs"]["mean_jct_s"]
    # On the same two jobs, which no longer wait behind the large one, it is the other way round.
    assert [each["same_jobs"]["mean_jct_s"] / HOUR_S for each in (small, large)] == [1.5, 1]
    assert [(each["cannot_run"], each["rank"]) for each in (small, large)] == [(1, 2), (0, 1)]

    said = simulate(jobs, ["1x1", "1x4"])
    assert "Only B (4 GPUs) can run all the jobs." in said
    assert "A (1 GPU) cannot run 1 of the 3 jobs at all. That is over 99% of the work." in said
    assert "Given only the 2 jobs that every option can run, a job on B is finished 1 hour" in said


def test_the_verdict_names_a_quicker_cluster_that_lacks_some_jobs(simulate):
    said = simulate([(0, 1, 4), (9, 6, 1)], [FOUR_SLOW, TWO_FAST], "--speeds", "speeds.csv")
    assert (
        "Only A (4 x Slow) can run all the jobs. "
        "Option B (2 x Fast) is quicker, but cannot do 40% of the work."
    ) in said


def test_those_that_run_everything_are_compared_on_everything(simulate):
    said = simulate([(0, 10, 2), (0, 10, 2), (30, 1, 1)], ["1x1", "1x2", "1x4"])
    assert "Of the options that can run all the jobs, C (4 GPUs) finishes them soonest." in said
    assert "Given the 3 jobs that B and C can run, a job on C is finished 7 hours" in said


def test_clusters_that_can_run_nothing_give_no_times(simulate):
    said = simulate([(0, 1, 4)], ["1x1", "1x4"], "--out", "out")
    assert "A (1 GPU) cannot run any of the jobs." in said
    assert "There is no job that all the options can run" in words_of("out/comparison.html")
    assert "None of these options" in simulate([(0, 1, 4)], ["1x1", "1x2"], "--out", "out")


def test_a_near_tie_and_a_cluster_that_falls_behind_are_called_that(simulate):
    said = simulate([(hour, 2, 1) for hour in range(40)], ["1x1", "1x2", "1x3"])
    assert "B (2 GPUs) and C (3 GPUs) finish jobs about equally soon" in said
    assert "Option A (1 GPU) cannot keep up with this much work." in said


def test_several_orders_give_a_column_and_a_folder_each(simulate):
    jobs = [(0, 10, 1), (0, 10, 1), (0, 1, 1), (0, 1, 1)]
    found = simulate(jobs, ["1x1", "1x2"], "--queue", "fifo,sjf", "--json", "--out", "out")
    assert list(found["1x2"]) == ["fifo", "sjf"]
    assert [each["jobs"]["mean_jct_s"] / HOUR_S for each in found["1x2"].values()] == [10.5, 6]
    assert Path("out/A-1x1/sjf/events.jsonl").exists()
    words = words_of("out/comparison.html")
    assert "A fifo A sjf B fifo B sjf" in words and "Under sjf the answer is the same" in words


def test_a_bare_shape_takes_the_settings_of_the_scenario_beside_it(simulate):
    host = '[[host]]\nname = "box"\nemulate_gpus = "2x24G:Fast"\n'
    Path("lab.toml").write_text(f'[scheduler]\nqueue = "sjf"\n{host}')
    found = simulate([(0, 3, 1)], [FOUR_SLOW, "lab.toml"], "--speeds", "speeds.csv", "--json")
    assert [each["queue"] for each in found.values()] == ["sjf", "sjf"]
    assert found["lab.toml"]["comparison"]["gpus"] == "2 x Fast 24 GB"
    assert found["lab.toml"]["jobs"]["mean_jct_s"] == HOUR_S


def test_each_scenarios_sizes_and_speeds_hold_and_unmeasured_speeds_are_flagged(simulate):
    for model, size, speed in (("Old", "8G", 1), ("New", "80G", 4)):
        host = f'[[host]]\nname = "box"\nemulate_gpus = "1x{size}:{model}"\n'
        Path(f"{model}.toml").write_text(
            f'[[scheduler.gpu]]\nmodel = "{model}"\nspeed = {speed}\n{host}'
        )
    Path("large.csv").write_text("submit,duration,gpus,gpu_memory\n0,14400,1,4G\n1,60,1,70G\n")
    said = simulate([], ["Old.toml", "New.toml"], "--trace", "large.csv")
    assert "Option A (1 x Old 8 GB) cannot run 1 of the 2 jobs" in said
    assert "time to finish, on average 4 hours 1 hour" in said
    assert "have not been timed on New, so their speed there is an estimate" in said


def test_a_models_name_stays_text_on_the_page_and_in_the_folders(simulate):
    simulate([(0, 1, 1)], ["1x1:<b>../../x", "1x2"], "--out", "out")
    assert "<b>../" not in Path("out/comparison.html").read_text()
    assert {path.name for path in Path("out").iterdir()} == {
        "A-1x1-b-x",
        "B-1x2",
        "comparison.html",
    }


def test_the_same_cluster_twice_and_an_out_that_is_a_file_are_refused(simulate):
    assert "is given twice" in simulate([(0, 1, 1)], ["1x1", "1x1"], code=2)
    assert "is a file" in simulate([(0, 1, 1)], ["1x1", "1x2"], "--out", "speeds.csv", code=2)


def test_times_and_fractions_are_said_as_a_person_would():
    times = map(time_in_words, (0, 1, 95, 5400, 18_720, 172_000, 200_000, 9_000_000))
    assert list(times) == [
        *("no time", "1 second", "1.6 minutes", "1.5 hours"),
        *("5.2 hours", "48 hours", "2.3 days", "104 days"),
    ]
    assert list(map(percent, (0, 0.001, 0.999, 1))) == ["0%", "under 1%", "over 99%", "100%"]


def test_a_scenarios_speed_that_matches_no_gpu_is_pointed_out(simulate, capsys):
    tables = "".join(
        f'[[scheduler.gpu]]\nmodel = "{name}"\nspeed = 3\n' for name in ("V10", "H100")
    )
    job = '[[job]]\nclient = "ann"\nduration = "1s"\n'
    Path("lab.toml").write_text(f'[[host]]\nname = "box"\nemulate_gpus = "1:V100"\n{job}{tables}')

    said = simulate([(0, 1, 1)], ["lab.toml", "1x1:H100"])
    assert "sets a speed for 'V10'" in said and "for 'H100'" not in said
    assert main(["simulate", "lab.toml"]) == 0
    assert "sets a speed for 'V10'" in capsys.readouterr().err
