"""Turns what the probes measured into findings. Each failure comes with its fix."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpubus.cluster.doctor.deep.jobs import Probe, Report
from gpubus.cluster.doctor.findings import Finding, Verdict
from gpubus.messages.hosts import Gpu, GpuView
from gpubus.model.units import format_size

NAME_YOUR_SOFTWARE = (
    "Tell the doctor how your jobs find torch there: --python PATH, --requirements FILE "
    "or --setup LINE."
)
TRY_LATER = "Run `gpubus doctor --deep` again when the cluster is quieter."
SEE_WHAT_IS_DENIED = (
    "To see what is denied: gpubus run --host {host} --env GPUBUS_CONFINE=1 -- strace -f -Z COMMAND"
    "\nAllow that path with the host's setting confine_read or confine_write."
)
ON_THE_CPU = "on the CPU, since the GPU is emulated"


@dataclass
class GpuTrial:
    """All that was seen of one GPU: a cold job on it, that job's cancel, and then a warm job."""

    host: str
    before: GpuView
    cold: Probe | None = None
    warm: Probe | None = None
    outlived_cancel: bool = False
    held_bytes: int | None = None  # The memory in use during the cold job, if it was seen to rise.
    left_bytes: int | None = None  # The memory in use after the cancel, if it did not fall again.
    survivors: list[str] | None = None  # The cold job's live processes. None if nobody looked.

    @property
    def gpu(self) -> Gpu:
        return self.before.gpu

    def finding(self, check: str, verdict: Verdict, detail: str, fix: str | None = None) -> Finding:
        return Finding(
            check=check,
            verdict=verdict,
            detail=f"{self.host}, GPU {self.gpu.index}: {detail}",
            fix=fix,
            host=self.host,
            gpu=self.gpu.index,
        )

    def how_to_drain(self) -> str:
        return f"Until it is mended, keep jobs away with: gpubus drain {self.host}"


def judge_gpu(trial: GpuTrial, why_not_granted: str) -> Iterator[Finding]:
    """Yield the GPU's four findings, or one that says why its checks could not be run."""
    if trial.cold is None:
        yield _judge_untried_gpu(trial, why_not_granted)
        return
    if not trial.cold.reports:
        yield trial.finding("granted GPU", "fail", *why_no_report(trial.cold))
        return
    (report,) = trial.cold.reports
    yield _judge_grant(trial, report)
    yield _judge_product(trial, report)
    yield _judge_cancel(trial)
    yield _judge_warm_start(trial, report)


def why_no_report(probe: Probe) -> tuple[str, str]:
    """Return what became of a probe that said nothing, and what to do about it."""
    job = probe.job
    if job.state == "unknown":
        return f"its host fell silent during job {job.id}.", "Run `gpubus doctor` on that host."
    words = [f"job {job.id} {job.state}", job.reason, probe.last_error_line]
    detail = ": ".join(filter(None, words)).removesuffix(".") + "."
    look = f"See: gpubus logs {job.id} --stderr"
    if job.outcome and job.outcome.cause == "time_limit":
        return detail, f"A hang is mostly the driver's: check that nvidia-smi answers there. {look}"
    if job.exit_code() in (126, 127):
        return detail, NAME_YOUR_SOFTWARE
    return detail, look


def _judge_untried_gpu(trial: GpuTrial, why_not_granted: str) -> Finding:
    use = trial.before.use
    if use.faulty:
        fix = f"Run `gpubus doctor` and nvidia-smi on {trial.host}. They say what the card needs."
        return trial.finding("granted GPU", "fail", f"it {use.blocked}.", fix)
    if trial.before.jobs:
        why = f"job {trial.before.jobs[0]} is using it"
    else:
        why = f"it {use.blocked}" if use.blocked else why_not_granted
    return trial.finding("granted GPU", "skip", f"no check was run, because {why}.", TRY_LATER)


def _judge_grant(trial: GpuTrial, report: Report) -> Finding:
    if fault := _fault_in_the_grant(trial, report):
        return trial.finding("granted GPU", "fail", *fault)
    if trial.gpu.emulated:
        return trial.finding("granted GPU", "ok", "the job was told of this emulated GPU alone.")
    if not trial.gpu.uuid:
        detail = "CUDA shows the job one GPU, but NVML gives no UUID to compare it with."
        return trial.finding("granted GPU", "skip", detail, "A newer driver may give one.")
    return trial.finding("granted GPU", "ok", f"CUDA shows the job {trial.gpu.uuid} alone.")


def _fault_in_the_grant(trial: GpuTrial, report: Report) -> tuple[str, str] | None:
    """Return a detail and a fix if the job did not see exactly the GPU that it was granted."""
    overridden = (
        "Look for a setup line, a wrapper or a sitecustomize that changes the job's variables, "
        f"such as CUDA_VISIBLE_DEVICES. Else run `gpubus restart` on {trial.host}."
    )
    if report["indexes"] != str(trial.gpu.index):
        return f"the job was told of GPU {report['indexes']!r}.", overridden
    if trial.gpu.emulated:
        return None
    if error := report.get("uuids_error"):
        fix = (
            f"Check that the job's account may open /dev/nvidia* on {trial.host}, and that "
            "libcuda.so.1 is installed. After a driver upgrade, reboot."
        )
        if trial.cold and _was_confined(trial.cold):
            fix += f"\nThe job was confined. {SEE_WHAT_IS_DENIED.format(host=trial.host)}"
        return f"the job cannot start CUDA: {error}.", fix
    uuids = report.get("uuids", [])
    is_the_granted_one = len(uuids) == 1 and (trial.gpu.uuid or uuids[0]).endswith(uuids[0])
    if not is_the_granted_one:
        shown = ", ".join(uuids) or "no GPU"
        return f"the job was granted {trial.gpu.uuid}, but CUDA shows it {shown}.", overridden
    return None


def _judge_product(trial: GpuTrial, report: Report) -> Finding:
    if not report["has_torch"]:
        return _skipped_without_torch(trial, "product", report)
    if fault := _fault_in_the_product(trial, report):
        return trial.finding("product", "fail", *fault)
    size = report["product"]["size"]
    flops = report["product"]["flops"]
    speed = f"{flops / 1e12:.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:.1f} GFLOP/s"
    detail = f"a {size} x {size} float32 product is right, at {speed}"
    detail += f", {ON_THE_CPU}." if trial.gpu.emulated else "."
    return trial.finding("product", "ok", detail)._replace(flops=flops)


def _fault_in_the_product(trial: GpuTrial, report: Report) -> tuple[str, str] | None:
    """Return a detail and a fix if the matrix product failed or came out wrong."""
    if error := report.get("product_error"):
        fix = (
            f"Run `gpubus doctor` on {trial.host} with that Python first on PATH. "
            "It says whether this torch suits the driver and the card."
        )
        return f"torch in {report['python']} failed: {error.removesuffix('.')}.", fix
    if not report["product"]["is_right"]:
        drain = trial.how_to_drain()
        fix = f"Look for memory errors with `nvidia-smi -q -d ECC`, and for heat. {drain}"
        return "a matrix product came out wrong.", fix
    return None


def _judge_cancel(trial: GpuTrial) -> Finding:
    fix = (
        f"See what holds the GPU with nvidia-smi and ps on {trial.host}. A process that cannot "
        f"be killed needs a reboot. {trial.how_to_drain()}"
    )
    if trial.outlived_cancel:
        return trial.finding("cancel", "fail", "the job did not end when it was cancelled.", fix)
    if trial.survivors:
        pids = ", ".join(name.partition(":")[0] for name in trial.survivors)
        return trial.finding("cancel", "fail", f"processes outlived their job: {pids}.", fix)
    if trial.left_bytes is not None:
        was = format_size(trial.before.use.used_bytes or 0)
        detail = f"{format_size(trial.left_bytes)} is still in use, against {was} before the job."
        return trial.finding("cancel", "fail", detail, fix)
    if trial.held_bytes is not None:
        freed = format_size(trial.held_bytes - (trial.before.use.used_bytes or 0))
        return trial.finding("cancel", "ok", f"the {freed} that the job held is free again.")
    if trial.survivors is None:
        return trial.finding("cancel", "skip", "no later job could look for leftovers.", TRY_LATER)
    if trial.gpu.emulated:
        detail = "no process is left to hold memory, which an emulated GPU keeps on the CPU."
        return trial.finding("cancel", "ok", detail)
    detail = "no process is left, but NVML never showed the job's memory, so that is unchecked."
    return trial.finding("cancel", "skip", detail, "Watch nvidia-smi there while you cancel a job.")


def _judge_warm_start(trial: GpuTrial, cold_report: Report) -> Finding:
    if not cold_report["has_torch"]:
        return _skipped_without_torch(trial, "warm start", cold_report)
    if _fault_in_the_grant(trial, cold_report) or _fault_in_the_product(trial, cold_report):
        detail = "a warm job cannot work where a cold one does not."
        return trial.finding("warm start", "skip", detail, "Mend the failure above first.")
    if trial.warm is None:
        return trial.finding("warm start", "skip", "another job took the GPU first.", TRY_LATER)
    if not trial.warm.reports:
        return trial.finding("warm start", "fail", *why_no_report(trial.warm))
    start = trial.warm.job.start
    (report,) = trial.warm.reports
    if trial.warm.job.spec.setup:
        fix = "To try a warm start, name the environment's interpreter with --python instead."
        return trial.finding("warm start", "skip", "a job with a setup line starts cold.", fix)
    without = "Leave out --warm on this host until that is mended. Jobs then only start slower."
    if start and start.confined and not start.warm:
        fix = "Only the host's own Python starts a confined job warm."
        return trial.finding("warm start", "skip", f"it started cold: {start.why_cold}.", fix)
    if start and not start.warm:
        return trial.finding("warm start", "fail", f"it started cold: {start.why_cold}.", without)
    if fault := _fault_in_the_grant(trial, report) or _fault_in_the_product(trial, report):
        detail, _ = fault
        return trial.finding("warm start", "fail", detail, without)
    where = ON_THE_CPU if trial.gpu.emulated else "with CUDA, on this GPU"
    return trial.finding("warm start", "ok", f"a warm job computes {where}.")


def worked_unconfined(trial: GpuTrial) -> bool:
    """Return whether the GPU's cold job found nothing wrong, and was not confined."""
    if trial.cold is None or not trial.cold.reports or _was_confined(trial.cold):
        return False
    return fault_in(trial, trial.cold.reports[0]) is None


def judge_confined_job(probe: Probe, trial: GpuTrial | None) -> Finding:
    """Judge a job that asked to be confined. `trial` is that of its GPU, if it was granted one."""
    host = probe.job.spec.host

    def finding(verdict: Verdict, detail: str, fix: str | None = None) -> Finding:
        return Finding("confined job", verdict, f"{host}: {detail}", fix, host=host)

    if trial is None:
        return finding("skip", "another job took the GPU first.", TRY_LATER)
    fix = f"The job worked when it was not confined. {SEE_WHAT_IS_DENIED.format(host=host)}"
    if not probe.reports:
        detail, _ = why_no_report(probe)
        return finding("fail", detail, fix)
    if not _was_confined(probe):
        fix = f"`gpubus doctor` on {host} says why, and what other users' jobs can reach."
        return finding("skip", "it did not confine the job.", fix)
    (report,) = probe.reports
    if fault := fault_in(trial, report):
        detail, _ = fault
        return finding("fail", detail, fix)
    if (
        trial.cold
        and trial.cold.reports
        and trial.cold.reports[0]["has_torch"] != report["has_torch"]
    ):
        return finding("fail", f"{report['python']} cannot find its torch.", fix)
    works = f"runs {ON_THE_CPU}" if trial.gpu.emulated else "can use CUDA"
    return finding("ok", f"a confined job {works}.")


def fault_in(trial: GpuTrial, report: Report) -> tuple[str, str] | None:
    """Return a detail and a fix if the job had the wrong GPU, or its product failed."""
    fault = _fault_in_the_grant(trial, report)
    return fault or (_fault_in_the_product(trial, report) if report["has_torch"] else None)


def _was_confined(probe: Probe) -> bool:
    return bool(probe.job.start and probe.job.start.confined)


def _skipped_without_torch(trial: GpuTrial, check: str, report: Report) -> Finding:
    return trial.finding(check, "skip", f"{report['python']} has no torch.", NAME_YOUR_SOFTWARE)


def judge_all_reduce(ranks: str, backend: str, probe: Probe) -> Finding:
    """Judge a gang. `ranks` says which GPUs it had, as the start of a sentence."""
    job = probe.job
    if job.state == "queued":
        detail = f"{ranks}: job {job.id} did not start: {job.reason}."
        return Finding("all-reduce", "skip", detail, TRY_LATER)
    fix = (
        "Ranks connect to each other directly, so hosts need an open firewall between them, and "
        f"an `address` that the others reach. See: gpubus logs {job.id} --stderr"
    )
    if backend == "nccl":
        fix += (
            "\nWith NCCL_DEBUG=INFO a job's log says more. NCCL_P2P_DISABLE=1 and "
            "NCCL_IB_DISABLE=1 rule out the ways that most often fail."
        )
    if _was_confined(probe):
        host = job.leases[0].host
        fix += f"\nThe ranks were confined. {SEE_WHAT_IS_DENIED.format(host=host)}"
    if errors := [report["sum_error"] for report in probe.reports if "sum_error" in report]:
        return Finding("all-reduce", "fail", f"{ranks}: {errors[0].removesuffix('.')}.", fix)
    if len(probe.reports) < job.spec.nodes:
        why, _ = why_no_report(probe)
        return Finding("all-reduce", "fail", f"{ranks}: {why}", fix)
    sums = [report["sum"] for report in probe.reports]
    if not all(each["is_right"] for each in sums):
        return Finding("all-reduce", "fail", f"{ranks}: the sum came out wrong.", fix)
    took_ms = 1000 * max(each["took_s"] for each in sums)
    way = "NCCL" if backend == "nccl" else "gloo, on the CPU, since a GPU is emulated"
    detail = f"{ranks}: {format_size(sums[0]['bytes'])} is summed in {took_ms:.1f} ms by {way}."
    return Finding("all-reduce", "ok", detail)
