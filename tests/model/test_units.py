import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubus.model.errors import InputError
from gpubus.model.text import printable
from gpubus.model.timing import duration_s
from gpubus.model.units import (
    format_duration,
    format_size,
    parse_duration,
    parse_gpu_shape,
    parse_size,
)


def test_durations_as_people_write_them():
    written = {"90": 90, "90s": 90, "5m": 300, "1h30m": 5400, "2d": 172800, "01:30:00": 5400}
    written |= {" 1H 30M ": 5400, "0.5s": 0.5, "250ms": 0.25, "0": 0, 1.5: 1.5}
    assert {text: parse_duration(text) for text in written} == written


@pytest.mark.parametrize("text", ["", "-5", "nan", "inf", "1:30", "1h30", "5x", "9999d", True, -1])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(InputError, match="1h30m"):
        parse_duration(text)


def test_sizes_are_binary_in_any_case():
    assert {parse_size(text) for text in ("10G", "10GB", "10GiB", "10gib", "10240m")} == {
        10 * 2**30
    }


def test_gpu_shapes():
    assert [parse_gpu_shape(text) for text in (4, "4X24G")] == [(4, None), (4, 24 * 2**30)]


@pytest.mark.parametrize("text", ["x", "-1", "4x", "4x24", "2000", "4xlots"])
def test_a_doubtful_gpu_shape_is_refused(text):
    with pytest.raises(InputError):
        parse_gpu_shape(text)


@given(st.text("0123456789.:smhdxkgib -e"))
def test_any_text_is_a_value_or_a_clear_refusal(text):
    for parse in (parse_duration, parse_size):
        with contextlib.suppress(InputError):
            assert parse(text) >= 0


def test_durations_and_sizes_as_people_read_them():
    shown = [format_duration(s) for s in (0.004, 0.9996, 2.54, 59.97, 3725, 90000)]
    assert shown == ["4ms", "1s", "2.5s", "1m00s", "1h02m", "1d01h"]
    assert [format_size(n) for n in (0, 1023, 20 * 2**30)] == ["0 B", "1023 B", "20 GiB"]


@given(st.text(st.characters()))
def test_printable_text_has_no_control_character(text):
    assert printable(text).isprintable()


def test_work_lasts_its_budget_or_its_compute_and_never_zero():
    assert (duration_s(1, 3), duration_s(4, 3)) == (3, 4)
    assert duration_s(0, 0) > 0
