"""The pace and the total that a host reads in a job's log. Jobs here take 10 steps a second."""

import pytest
from pytest import approx

from gpubus.services.host.workshop.progress import log_reader
from support.joblogs import UP, PlayedLog, bar

STEP_S = 0.1


@pytest.fixture
def log(tmp_path):
    return PlayedLog(tmp_path)


def assert_steady(log, steps_per_s=10, rel=0.05):
    """Check that the job has a pace now, and never had a wrong one."""
    assert log.look().steps_per_s
    assert log.paces() == approx([steps_per_s] * len(log.paces()), rel=rel)


@pytest.mark.parametrize(
    ("line", "total"),
    [
        ("step {n}: train loss 1.61, val loss 1.25\n", None),
        ("iter {n}: loss 2.1, time 31.2ms, mfu 4.5%\n", None),
        ("2026-01-05 10:00:01,120 INFO [test.py:40] Step {n}/200 | loss=0.3\n", 200),
        ('{{"global_step": {n}, "loss": 0.5}}\n', None),
        (" iteration {n:8}/     200 | consumed samples: 512 | lm loss: 2.1E+00 |\n", 200),
        ("\r{n}/200 ━━━━━━━━━━ 1s 20ms/step - loss: 0.3", 200),
        ("\r{n}it [00:01, 10.00it/s]", None),
        ("Episode {n}\treward: 12.5\n", None),
    ],
)
def test_a_counter_gives_the_pace_and_a_total_if_it_has_one(log, line, total):
    log.out("Namespace(batch=32, lr=0.1)\nWill stop at step 10000\n")
    for number in range(1, 81):
        log.out(line.format(n=number), after_s=3 if number == 1 else STEP_S)
    assert_steady(log)
    last = log.seen[-1]
    assert (last.total, last.first_step_s) == (total, approx(3, abs=0.3))
    assert last.left_s == (approx(12, abs=0.2) if total else None)


@pytest.mark.parametrize("stream", ["out", "err"])
def test_a_bar_counts_on_either_stream_and_before_its_line_ends(log, stream):
    for count in range(6):
        getattr(log, stream)(bar(count, 50), after_s=4)
    last = log.look()
    assert (last.step, last.total, last.steps_per_s, last.left_s) == (5, 50, 0.25, 180)


EPOCH_STYLES = {
    "on each line": ("", "Epoch [{e}/5], Step [{n}/40], Loss: 0.3\n"),
    "counted from zero": ("", "epoch {e0}/5 batch {n}/40 loss 0.3\n"),
    "in a heading": ("Epoch {e}/5\n", "step {n}/40 loss 0.3\n"),
    "as Keras has it": ("Epoch {e}/5\n", "{n}/40 [===>...] - ETA: 1s - loss: 0.3\n"),
}


@pytest.mark.parametrize("style", EPOCH_STYLES)
def test_the_total_is_epochs_times_steps(log, style):
    heading, line = EPOCH_STYLES[style]
    for epoch in (1, 2, 3):
        log.out(heading.format(e=epoch))
        for number in range(5, 41, 5):
            log.out(line.format(e=epoch, e0=epoch - 1, n=number), after_s=5 * STEP_S)
        log.out("Validation step 1/2\nValidation step 2/2\n")
    assert_steady(log)
    assert log.totals() == {200} and (log.seen[-1].step, log.seen[-1].left_s) == (120, approx(8))


def test_a_step_that_runs_through_the_epochs_has_its_own_total(log):
    for number in range(1, 101):
        log.out(f"epoch {1 + number // 40}/5 step {number}/200 loss 0.3\n", after_s=STEP_S)
    assert_steady(log)
    assert (log.seen[-1].step, log.seen[-1].total) == (100, 200)


@pytest.mark.parametrize(
    "line", ["Epoch: [{e}][{n}/40]\tLoss 0.3\n", "[{e}, {n:5}] loss: 2.1\n", "step {n} loss 1\n"]
)
def test_epochs_of_an_unknown_number_give_a_pace_and_no_total(log, line):
    for epoch in (1, 2, 3):
        for number in range(0, 40, 5):
            log.out(line.format(e=epoch, n=number), after_s=5 * STEP_S)
    assert_steady(log)
    assert not log.totals()


def run_bar(log, total, title="", **options):
    log.err(bar(0, total, title, **options))
    for count in range(1, total + 1):
        log.err(bar(count, total, title, **options), after_s=STEP_S)


def test_a_bar_that_starts_again_loses_its_total_until_the_epochs_are_named(log):
    for _ in range(2):
        run_bar(log, 30)
        log.err("\n")
    assert log.look().total is None
    log.out("Epoch 2/4 loss 0.5\n")
    run_bar(log, 30)
    assert_steady(log)
    assert (log.seen[-1].step, log.seen[-1].total) == (90, 120)


def test_epochs_that_are_run_again_for_each_fold_are_not_the_whole_job(log):
    for epoch in (1, 2, 3, 1, 2):
        run_bar(log, 20, f"Epoch {epoch}/3")
    assert_steady(log)
    assert log.seen[-1].total is None


def test_nested_bars_count_the_inner_steps_of_all_the_outer_ones(log):
    log.err(bar(0, 5, "Epochs"))
    for epoch in (1, 2, 3):
        run_bar(log, 40, is_nested=True)
        log.err(bar(40, 40) + "\n" + bar(epoch, 5, "Epochs"))
    assert_steady(log)
    assert log.totals() == {200} and log.seen[-1].step == 120


def test_downloads_and_the_loading_of_data_are_not_progress(log):
    run_bar(log, 30, "model.safetensors", unit="B")
    run_bar(log, 30, "Map", unit=" examples")
    run_bar(log, 30, unit="files")
    run_bar(log, 30, "Loading checkpoint shards")
    for size in range(30):
        log.err(f"\r 10%|█  | {size}.5M/170M [00:01<00:09, 17.1MB/s]", after_s=STEP_S)
        log.out(f"saved {size} files to cuda:0, loss={size}\n")
    assert not log.look().is_from_log and not log.paces() and not log.totals()


def test_training_wins_over_a_longer_bar_before_it_and_a_bar_after_it(log):
    run_bar(log, 150, "Indexing")
    assert not log.totals()
    for number in range(40):
        log.out(f"step {number} loss 0.1\n", after_s=2 * STEP_S)
    run_bar(log, 100)
    last = log.look(has_ended=True)
    assert (last.steps_per_s, last.total) == (approx(5), None)


@pytest.mark.parametrize(("line", "step"), [("Epoch {e}/10\n", 5), ("Epoch {e}/10 loss=0.5\n", 6)])
def test_epochs_alone_are_counted_as_they_begin_or_end(log, line, step):
    for epoch in range(1, 7):
        log.out(line.format(e=epoch), after_s=20)
    last = log.look()
    assert (last.step, last.total, last.steps_per_s) == (step, 10, 0.05)


def play_trainer(log, *, resumes_at=0, evaluates_first=False):
    """Write what Hugging Face's Trainer does in 3 of 4 epochs, each of 100 steps."""

    def evaluate(epoch):
        for count in range(0, 11, 2):
            log.err(bar(count, 10, is_nested=True), after_s=0.05)
        log.out(f"{{'eval_loss': '1.413', 'eval_runtime': '0.5333', 'epoch': '{epoch:g}'}}\n")
        log.err(f"\n\r{' ' * 47}{UP}")

    log.err(bar(0, 400), after_s=8)
    if evaluates_first:
        evaluate(resumes_at / 100)
    for step in range(resumes_at + 1, 301):
        log.err(bar(step, 400), after_s=STEP_S)
        if step % 50 == 0:
            log.err(f"\r{' ' * 47}\r")
            log.out(f"{{'loss': '1.76', 'learning_rate': '4.2e-05', 'epoch': '{step / 100:g}'}}\n")
            log.err(bar(step, 400))
        if step % 100 == 0:
            evaluate(step / 100)


@pytest.mark.parametrize("options", [{}, {"resumes_at": 150, "evaluates_first": True}])
def test_the_trainers_bar_counts_and_its_evaluations_do_not(log, options):
    play_trainer(log, **options)
    assert_steady(log, rel=0.08)
    last = log.seen[-1]
    assert log.totals() == {400} and (last.step, last.left_s) == (300, approx(10, rel=0.08))
    assert last.first_step_s == approx(8.5, abs=1)


def test_lightnings_bars_give_a_pace_and_no_total(log):
    log.out("\rSanity Checking: |   | 0/? [00:00<?, ?it/s]" + bar(2, 2, "Sanity Checking"))
    log.out("\rTraining: |          | 0/? [00:00<?, ?it/s]")
    for epoch in range(3):
        log.out(bar(0, 50, f"Epoch {max(epoch - 1, 0)}") + bar(0, 50, f"Epoch {epoch}"))
        for count in range(1, 51):
            log.out(2 * bar(count, 50, f"Epoch {epoch}", after=", loss=1.5"), after_s=STEP_S)
        for count in range(3):
            log.out(bar(count, 2, "Validation DataLoader 0", is_nested=True), after_s=0.02)
    assert_steady(log)
    assert not log.totals()


def test_ranks_that_print_the_same_steps_count_once(log):
    for epoch in (1, 2):
        for number in range(2, 41):
            for step in (number, number - 1):
                log.out(f"Epoch {epoch}/4 step {step}/40\n", after_s=STEP_S / 2)
    assert_steady(log)


def test_output_that_comes_in_bursts_gives_the_same_pace(log):
    lines = [f"step {number} loss 0.123456\n" for number in range(1, 1001)]
    log.age_s = 5
    for start in range(0, 900, 150):
        log.out("".join(lines[start : start + 150]), after_s=150 * STEP_S)
    log.out("".join(lines[900:]), after_s=100 * STEP_S + 60)  # It saved its model, and exited.
    assert_steady(log)
    assert log.seen[-1].first_step_s == approx(5, abs=0.2)


@pytest.mark.parametrize(
    ("heading", "line"),
    [("", "Epoch {e}/9 step {n}/700 loss 0.3\n"), ("Epoch {e}/9\n", "step {n}/700 loss 0.3\n")],
)
def test_a_flood_is_skimmed_and_its_epochs_are_still_counted(log, monkeypatch, heading, line):
    monkeypatch.setattr(log_reader, "MOST_LINES_PARSED", 5)
    for epoch in range(1, 9):
        log.out(heading.format(e=epoch))
        for number in range(1, 701):
            log.out(line.format(e=epoch, n=number), after_s=0.001)
    assert_steady(log, steps_per_s=1000)
    assert (log.seen[-1].step, log.seen[-1].total) == (5600, 6300)


def test_a_flood_whose_laps_cannot_be_counted_has_no_pace(log, monkeypatch):
    monkeypatch.setattr(log_reader, "MOST_LINES_PARSED", 5)
    for number in range(8000):
        log.out(f"step {number % 700}\n", after_s=0.001)
    assert not log.look().steps_per_s and not log.paces()


def test_a_restarted_host_goes_on_from_what_it_saved(log, monkeypatch):
    monkeypatch.setattr(log_reader, "SAVE_EVERY_S", 0)
    log.out("Epoch 1/2\n", after_s=7)
    for count in range(60):
        log.err(bar(count, 100), after_s=STEP_S)
        log.restart_host()
    assert_steady(log)
    assert (log.seen[-1].total, log.seen[-1].first_step_s) == (200, approx(7, abs=0.2))
