"""A host's core and its real ledger, with no clock and no socket."""

from gpubus.messages import frames
from gpubus.messages.frames import Frame
from gpubus.messages.jobs import Lease
from gpubus.messages.specs import JobSpec
from gpubus.services.host.core import HostCore
from gpubus.services.host.ledger import Ledger
from support.bench import inventory


class HostBench:
    def __init__(self, path, limits=None):
        self.ledger = Ledger(path, limits)
        self.now_s = 0.0
        self.restart()

    def restart(self, boot="boot"):
        ledger = self.ledger
        mine = inventory(2, boot=boot)
        self.core = HostCore("box", mine, ledger.spent(), ledger.leases(), archive=ledger)
        return self.step()

    def step(self, *events, after_s=0.0):
        self.now_s += after_s
        effects = self.core.step(events, self.now_s)
        self.ledger.commit(effects.persist)
        return effects


def from_scheduler(body):
    return Frame(src="scheduler", role="scheduler", dst="box", body=body, path=(10,))


def grant(number, gpu=0, idle_limit_s=None, **lease):
    return from_scheduler(
        frames.LeaseGrant(
            job_id=number,
            user="ann",
            lease=Lease(host="box", vlan=10, number=number, gpus=(gpu,), **lease),
            spec=JobSpec(argv=(b"x",), idle_limit_s=idle_limit_s),
        )
    )
