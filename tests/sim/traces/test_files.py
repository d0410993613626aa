import bz2
import gzip
import lzma
import zipfile
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubus.model.errors import InputError
from gpubus.sim.traces.files import read_trace

GIB = 2**30
JOBS = [(0, 1500.5, 1), (3600, 90, 8), (86400 * 14, 12000, 2)]
ORIGIN = datetime(2024, 2, 1, 13, 5)
CLEAN = "submit,duration,gpus\n" + "".join(f"{s},{d},{g}\n" for s, d, g in JOBS)
SACCT = """JobID|User|State|Submit|Start|Elapsed|Timelimit|SubmitLine|AllocTRES
7|ann|CANCELLED by 12|2024-02-01T00:00:00|2024-02-01T00:00:09|1-00:00:01|2-00:00:00|sbatch "a
b|cpu=4,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G
7.batch||CANCELLED|2024-02-01T00:00:09|2024-02-01T00:00:09|1-00:00:01|||gres/gpu=2
8|bob|COMPLETED|2024-02-01T00:01:00|2024-02-01T00:01:00|05:30|UNLIMITED||gres/gpu:t4=1,gres/gpu:v100=2
9|bob|RUNNING|2024-02-01T00:02:00|2024-02-01T00:02:00|00:00:05|UNLIMITED||gres/gpu=1
10|bob|CANCELLED|2024-02-01T00:03:00|None|00:00:00|UNLIMITED||
11|bob|COMPLETED|2024-02-01T00:04:00|2024-02-01T00:04:00|00:00:05|UNLIMITED||cpu=1
"""


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "trace").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_trace(tmp_path / "trace", **options)

    return read


def essence(trace):
    return [(job.submit_s - trace.jobs[0].submit_s, job.duration_s, job.gpus) for job in trace.jobs]


def left_out(trace):
    return {each["reason"]: each["first_line"] for each in trace.left_out.as_fields()}


def dated(spelling):
    rows = (f'"{ORIGIN + timedelta(seconds=s):{spelling}}",{d},{g}\n' for s, d, g in JOBS)
    return "timestamp,duration,num_gpus\n" + "".join(rows)


SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "a mark and CRLF": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "a title": ("Caf\xe9 jobs, 2024\n\n" + CLEAN).encode("cp1252"),
    "blank rows": CLEAN.replace("\n", "\n,,\n\n"),
    "other names": CLEAN.replace("submit,duration,gpus", '" Submit Time","RunTime (s)", GPU_NUM'),
    "unsorted": "submit,duration,gpus\n3600,90,8\n1209600,12000,2\n0,1500.5,1\n",
    "joined files": CLEAN.replace("3600,", "submit,duration,gpus\n3600,"),
    "thousands": 'submit,duration,gpus\n0,"1,500.5",1\n"3,600",90,8\n"1,209,600","12,000",2\n',
    "units": "submit_h,duration,gpus\n0,00:25:00.5,1\n1,1m30s,8\n336,3:20:00,2.0\n",
    "start and end": "submit,start,end,gpus\n0,1,1501.5,1\n3600,4e3,4090,8\n1209600,0,12e3,2\n",
    "milliseconds": "submit,duration,gpus\n"
    + "".join(f"{17 * 10**11 + s * 1000},{d},{g}\n" for s, d, g in JOBS),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "xz": lzma.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    **{
        spelling: dated(spelling)
        for spelling in (
            *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%Y%m%d%H%M%S"),
            *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M", "%b %d, %Y %H:%M"),
            *("%a %d/%m/%Y %H:%M", "%H:%M %d/%m/%Y", "%Y%m%d%H%M", "%Y-%m-%d %H:%M PST"),
        )
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_a_trace_as_people_save_it_reads_like_the_clean_one(read, form):
    trace = read(SAVED[form])
    assert (essence(trace), left_out(trace)) == (JOBS, {})


def test_a_zip_of_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    assert essence(read_trace(tmp_path / "t.zip")) == JOBS


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            "submit,duration\n01/02/2024,1\n03/04/2024,1\n",
            "line 2: submit may have the day or the month",
        ),
        ("submit,duration\n13/02/2024,1\n02/14/2024,1\n", "line 3: .* other way round"),
        ("submit;duration\n0;1.234\n", "line 2: '1.234' in duration"),
        ("submit,duration\n45323.5,1\n45324.25,1\n", "line 2: .* spreadsheet's days"),
        ("submit,duration\n0,soon\n1,later\n2,3\n", "line 2: cannot read 'soon' in duration"),
        ('submit,duration,gpus\n0,1,1\n"1,2,3\n4,5,6\n', "line 3: .* quote is left open"),
        ('submit,duration,name\n0,1,"big\n1,1,b\n', "line 2: .* quote is left open"),
        ("submit,duration\n24-01-31 10:00,1\n24-02-01 10:00,1\n", "year first or last"),
        ("title\nsubmit,gpus\n0,1\n", "line 2: .* no column of durations"),
        ("1,2,3\n4,5,6\n", "--columns"),
        ("", "empty"),
        ("submit,duration,gpus\n", "no job"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot read"),
        (bytes(100), "not text"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_doubtful_trace_is_refused_with_the_line_and_the_cause(read, data, words):
    with pytest.raises(InputError, match=words):
        read(data)


def test_unusable_rows_are_counted_with_their_first_line(read):
    trace = read(CLEAN + "5,,1\n6,-4,1\n7,1,0\n8,1,1,1\nTotal,13590,11\n")
    assert essence(trace) == JOBS
    assert sorted(left_out(trace).values()) == [5, 6, 7, 8, 9]


def test_ties_follow_the_file_when_it_is_in_order_and_the_ids_when_not(read):
    rows = ["10,0,1", "9,0,2", "11,5,3"]
    orders = {"012": [1, 2, 3], "210": [1, 2, 3], "021": [2, 1, 3]}
    for order, durations in orders.items():
        trace = read("id,submit,duration\n" + "\n".join(rows[int(n)] for n in order))
        assert [job.duration_s for job in trace.jobs] == durations
        assert "each job takes one" in trace.notices[0]


@pytest.mark.parametrize("delimiter", ["|", "|#"])
def test_sacct(read, delimiter):
    trace = read(SACCT.replace("|", delimiter))
    assert essence(trace) == [(0, 86401, 2), (60, 330, 3)]
    assert [(job.user, job.estimate_s) for job in trace.jobs] == [("ann", 172800), ("bob", None)]
    assert left_out(trace) == {"had not ended": 6, "never started": 7, "asks for no GPU": 8}


def test_sacct_with_no_header_or_in_its_default_layout(read):
    header, _, rows = SACCT.partition("\n")
    assert essence(read(rows, columns=header.split("|"))) == essence(read(SACCT))
    aligned = (
        "JobID      State               Submit    Elapsed  AllocTRES\n"
        "----- ---------- ------------------- ---------- ----------\n"
        "7     CANCELLED+ 2024-02-01T00:00:00   00:01:00 gres/gpu=2\n"
        "8      COMPLETED 2024-02-01T00:00:00   00:01:00 billing=3+\n"
    )
    trace = read(aligned)
    assert essence(trace) == [(0, 60, 2)] and "--parsable2" in next(iter(left_out(trace)))


def test_swf(read):
    tail = "-1 -1 -1 -1 -1 -1"
    trace = read(
        "; Computer: a test\n"
        f"1 0 5 100 4 -1 -1 8 600 -1 1 7 {tail}\n"
        f"2 9 5 50 2 -1 -1 -1 -1 -1 1 -1 {tail}\n"
        f"3 9 5 -1 2 -1 -1 2 60 -1 5 7 {tail}\n"
    )
    assert essence(trace) == [(0, 100, 8), (9, 50, 2)]
    assert [(job.user, job.estimate_s) for job in trace.jobs] == [("user7", 600), ("trace", None)]
    assert list(left_out(trace).values()) == [4]


@given(cells=st.lists(st.text('019.,;:-/|"\n eT', max_size=12), min_size=3, max_size=9))
def test_any_cells_give_a_trace_or_a_clear_refusal(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_text(
        "submit,duration,gpus\n" + "\n".join(",".join(cells[n : n + 3]) for n in (0, 3, 6))
    )
    try:
        assert all(job.gpus > 0 and job.duration_s >= 0 for job in read_trace(path).jobs)
    except InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("first", "second", "gap_s"),
    [
        ("20240131", "20240201", 86400),
        ("1700000000000000", "1700000005000000", 5),
        ("2024-03-10 01:59:00 EST", "2024-03-10 03:00:00 EDT", 60),
        ("2024-03-10 10:00:00 GMT+2", "2024-03-10 08:00:01 UTC", 1),
    ],
)
def test_the_gap_between_two_instants(read, first, second, gap_s):
    assert essence(read(f"submit,duration\n{first},1\n{second},2\n")) == [(0, 1, 1), (gap_s, 2, 1)]


@pytest.mark.parametrize("submit", ["1e308", "-1e308", "1e18"])
def test_a_submit_too_far_away_to_add_a_run_time_to_is_left_out(read, submit):
    trace = read(f"submit,duration\n1,5\n{submit},5\n2,5\n")
    assert essence(trace) == [(0, 5, 1), (1, 5, 1)]
    assert [each["first_line"] for each in trace.left_out.as_fields()] == [3]


def test_a_row_is_kept_when_what_the_replay_needs_is_there(read):
    trace = read(
        "name,submit,start,end,duration,estimate,user\n#1,0,0,10,,tbd\nb,1,x,x,5,9,u\nc,2,2,3,,,u\n"
    )
    assert (essence(trace), left_out(trace)) == ([(0, 10, 1), (1, 5, 1), (2, 1, 1)], {})
    assert any("line 2" in notice for notice in trace.notices)


def test_sacct_without_resources_still_has_steps_and_running_jobs(read):
    trace = read(
        "JobID|State|Submit|Elapsed\n1|COMPLETED|0|9\n1.batch|COMPLETED|0|9\n2|RUNNING|0|9\n"
    )
    assert (len(trace.jobs), left_out(trace)) == (1, {"had not ended": 4})


@pytest.mark.parametrize(
    "title", ["gpu_request", "GPU Request", "requested_gpus", "ReqGPUs", "total_gpus", "GPU(s)"]
)
def test_other_names_for_the_number_of_gpus(read, title):
    trace = read(CLEAN.replace("gpus", title))
    assert (essence(trace), trace.notices) == (JOBS, ())


@pytest.mark.parametrize(
    ("titles", "gpus"),
    [
        ("gpu_request,worker_num", [32, 4]),
        ("gpus_per_node,nodes", [32, 4]),
        ("gpu_num,node_num", [2, 1]),
    ],
)
def test_gpus_that_are_given_for_each_worker_are_multiplied(read, titles, gpus):
    trace = read(f"{titles},submit_time,duration\n2.0,16,0,5\n0.5,4,1,5\n")
    assert [job.gpus for job in trace.jobs] == gpus
    assert [job.share for job in trace.jobs] == [1, 0.5]


def test_a_row_with_no_number_of_workers_is_left_out(read):
    trace = read("gpu_request,worker_num,submit,duration\n1,2,0,5\n1,,1,5\n-2,-2,2,5\n")
    assert (essence(trace), [*left_out(trace).values()]) == ([(0, 5, 2)], [3, 4])


@pytest.mark.parametrize("title", ["plan_gpu", "gpu_hours", "GPU time (s)", "gpus_per_node"])
@pytest.mark.parametrize(("other", "gpus"), [("cpus", 1), ("gpu_num", 4)])
def test_a_column_that_speaks_of_gpus_and_is_not_read_is_named(read, title, other, gpus):
    trace = read(f"submit,duration,{title},{other}\n0,5,200,4\n")
    assert essence(trace) == [(0, 5, gpus)]
    assert f"not read: {title!r}." in trace.notices[-1]


def test_columns_replace_a_header_of_other_names(read):
    trace = read(
        CLEAN.replace("submit,duration,gpus", "t0,len,n"), columns=["submit", "duration", "gpus"]
    )
    assert (essence(trace), left_out(trace)) == (JOBS, {})


@pytest.mark.parametrize(
    ("title", "cell"),
    [
        ("gpu_memory", "24G"),
        ("GPU memory (GB)", "24"),
        ("gpu_mem_mib", "24576"),
        ("vram", "24 GiB"),
        ("min_gpu_memory_bytes", str(24 * GIB)),
        ("gpu_mem_mb", "24Gi"),
    ],
)
def test_gpu_memory_has_the_unit_of_its_cell_or_else_of_its_column(read, title, cell):
    trace = read(f"submit,duration,gpus,{title}\n0,5,1,{cell}\n1,5,1,\n")
    assert ([job.min_gpu_memory_bytes for job in trace.jobs], trace.notices) == ([24 * GIB, 0], ())


@pytest.mark.parametrize(("cell", "unit"), [(24, "GiB"), (24576, "MiB"), (24 * GIB, "bytes")])
def test_the_unit_that_is_guessed_for_gpu_memory_is_named(read, cell, unit):
    trace = read(f"submit,duration,gpus,gpu_memory\n0,5,1,{cell}\n")
    assert trace.jobs[0].min_gpu_memory_bytes == 24 * GIB
    assert f"read in {unit}" in trace.notices[0]


def test_alibabas_columns_give_shares_and_a_choice_of_models(read):
    trace = read(
        "name,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\n"
        "a,16384,1,460,,0,9,0\nb,16384,2,1000,V100M16|V100M32,1,9,1\nc,1,1,1001,,2,9,2\n"
    )
    found = [
        (job.gpus, job.share, job.asked_models, job.min_gpu_memory_bytes) for job in trace.jobs
    ]
    assert found == [(1, 0.46, (), 0), (2, 1, ("V100M16", "V100M32"), 0), (1, 1, (), 0)]


@pytest.mark.parametrize(
    ("title", "cell"), [("gpu_mem", "55%"), ("vram", "-5"), ("gpu_share", "50"), ("gpu_share", "x")]
)
def test_jobs_that_release_0_3_replayed_are_not_lost_to_a_column_that_it_ignored(read, title, cell):
    trace = read(f"submit,duration,gpus,{title}\n0,5,1,{cell}\n1,5,1,{cell}\n")
    assert [(job.share, job.min_gpu_memory_bytes) for job in trace.jobs] == [(1, 0)] * 2
    assert trace.notices == (
        f"a value in '{title}' that cannot be read counts as none (first on line 2).",
    )


def test_slurms_allocation_says_where_a_job_ran_and_its_request_what_it_needs(read):
    one_model, two_models = read(SACCT).jobs
    assert (one_model.ran_on, one_model.asked_models) == ("a100", ())
    assert (one_model.min_gpu_memory_bytes, two_models.ran_on) == (80 * GIB, "")
    assert read(SACCT.replace("AllocTRES", "ReqTRES")).jobs[0].asked_models == ("a100",)
