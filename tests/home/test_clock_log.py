"""What a clock log makes of the time in which its service did not run."""

from math import inf

import pytest

from gpubus.home import machine
from gpubus.home.clock_log import ClockLog

DAY_S = 86400.0
START = 1.7e9


@pytest.fixture
def restart(tmp_path, monkeypatch):
    def restart(boot, uptime_days, date_days):
        """Start the service, and return the date in days before which things are a week old."""
        monkeypatch.setattr(machine, "boot_id", lambda: boot)
        monkeypatch.setattr(machine, "seconds_since_boot", lambda: uptime_days * DAY_S)
        log = ClockLog(tmp_path / "clock.json")
        return (log.expiry_cutoff(7 * DAY_S, START + date_days * DAY_S) - START) / DAY_S

    return restart


def test_time_counts_while_the_machine_is_on_and_a_jump_does_not(restart):
    assert restart("first", uptime_days=0, date_days=0) == -inf
    assert restart("first", uptime_days=10, date_days=10) == 3
    assert restart("first", uptime_days=11, date_days=376) == 4
    assert restart("second", uptime_days=0, date_days=999) == 4
    assert restart("second", uptime_days=1, date_days=12) == 5


def test_a_damaged_log_only_keeps_things_for_longer(restart, tmp_path):
    restart("first", uptime_days=0, date_days=0)
    (tmp_path / "clock.json").write_text("[")
    assert restart("first", uptime_days=10, date_days=10) == -inf
    assert restart("first", uptime_days=20, date_days=20) == 13
