"""`--idle-limit` on a live cluster, and the admin's default for it."""

from gpubus.messages.frames import Refused

SAVES_WHEN_STOPPED = "echo a > early; trap 'echo b > late; exit 0' TERM; sleep 600 & wait"


def test_an_idle_job_is_warned_and_stopped_and_its_files_come_back(shared, tmp_path):
    options = ("--snapshot", "--idle-limit", "1s", "--retries", "2", "--shell")
    result = shared.gpubus("run", *options, "--", SAVES_WHEN_STOPPED)
    assert result.returncode != 0
    assert "warning: its GPU has been idle" in result.stderr
    assert "failed: reached its idle limit of 1s" in result.stderr
    assert [(tmp_path / name).read_text() for name in ("early", "late")] == ["a\n", "b\n"]
    job = shared.json("jobs", "--all")[-1]
    assert (job["idle_limit_s"], job["attempts"]) == (1, 1)


def test_the_admins_default_is_for_interactive_jobs_with_a_gpu_and_no_limit(new_bench):
    bench = new_bench(interactive_idle_limit=7200.0)
    bench.beacon("box", 4)

    def limit_of(**spec):
        return bench.show(bench.submit(**spec)).spec.idle_limit_s

    assert limit_of(interactive="notebook") == 7200
    assert limit_of(interactive="shell", idle_limit_s=86400.0) == 86400
    assert limit_of(interactive="shell", gpus=0) is None
    assert limit_of() is None


def test_a_limit_that_could_never_apply_is_refused(bench):
    bench.beacon("box", 1)
    for spec in ({"gpus": 0, "idle_limit_s": 60.0}, {"idle_limit_s": 0.0}):
        refusal = bench.answer(bench.request(**spec))
        assert isinstance(refusal, Refused)
        assert "--idle-limit" in refusal.message
