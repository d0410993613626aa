"""Gives a parser one input, and says what is wrong with how it took it."""

import resource
import signal
import traceback

CPU_LIMIT_S = 3.0
GROWTH_LIMIT_KIB = 256 * 1024


class Hang(BaseException):
    """No parser may catch it."""


def fault_in(target, data):
    """None, unless it raised an unclean error, hung, or raised the peak of memory by much."""
    before_kib, old = _peak_kib(), signal.signal(signal.SIGVTALRM, _on_alarm)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_LIMIT_S)
    try:
        target.read(data)
    except target.clean_error:
        pass
    except (Exception, Hang) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [each for each in frames if "/gpubus/" in each.filename] or frames
        return f"{type(error).__name__} in {ours[-1].name}, line {ours[-1].lineno}"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, old)
    return "a huge allocation" if _peak_kib() - before_kib > GROWTH_LIMIT_KIB else None


def _on_alarm(*_):
    raise Hang


def _peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
