"""Turns a live cluster's history into the events of a run, for `gpubus report`."""

from gpubus.api.connection.blocking import Session
from gpubus.bus.calls import call
from gpubus.cluster.scenarios.logged_events import logged_events, within
from gpubus.home.machine import now_s
from gpubus.home.paths import Home
from gpubus.messages.frames import BusQuery, BusReport
from gpubus.messages.jobs import Selection
from gpubus.messages.members import BUS, SCHEDULER
from gpubus.model import host_notes, job_notes
from gpubus.model.events import Event, event_of, run_ended, run_started
from gpubus.services.client import operations

# The logs are rotated, so jobs come from the journal, which has them all.
_FROM_LOGS = ("host_up", "host_silent", "stopped", "traffic", "routed")


def live_run(home: Home, session: Session) -> list[Event]:
    """Return the cluster's events, from its first job until now."""
    core = session.core
    jobs = session.run(operations.list_jobs(core, Selection()))
    hosts = session.run(operations.list_hosts(core))
    session.run(call(core, BUS, BusQuery(), BusReport))  # This makes the bus log its traffic.
    end_s = now_s()
    origin_s = min((job.submitted_at for job in jobs), default=end_s)
    logged = [event for event in logged_events(home) if event["event"] in _FROM_LOGS]
    # An event with `over_s` counts a period's traffic. Periods before the first job are left out.
    logged = [event for event in logged if "over_s" not in event or event["t"] >= origin_s]
    heard_of = {event.get("host") for event in logged}
    gpus = {host.name: [view.gpu for view in host.gpus] for host in hosts}
    # A host whose arrival is no longer in the logs is taken to have been up from the start.
    events = [
        event_of(host_notes.up(host.name, gpus[host.name]), SCHEDULER, 0)
        for host in hosts
        if host.name not in heard_of and host.state != "silent"
    ]
    events += sorted(logged, key=lambda event: event["t"])
    events += [
        event_of(note, SCHEDULER, note.at_s or 0) for job in jobs for note in job_notes.story(job)
    ]
    slots = {host.name: len(host.gpus) for host in hosts}
    models = {name: host_notes.models_of(its_gpus) for name, its_gpus in gpus.items()}
    opening = run_started("live", "this cluster", slots=slots, models=models, origin_at=origin_s)
    return [opening, *within(events, origin_s), run_ended(max(end_s - origin_s, 0))]
