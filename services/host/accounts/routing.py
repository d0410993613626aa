"""Decides under which account a job runs, and takes each action to that account's workshop.

A process can start jobs only under its own account. So for every other account there is a runner: a
process of that account, with a workshop in it, which is connected to the daemon by a Unix socket. A
place is the name of a workshop, and is stored in each lease's record.

    ""                      the daemon's own workshop
    account:NAME            a runner that a root daemon starts for that account (`spawn.py`)
    runner:USER:UID:HOME    a runner that the user started, on a host without root (`runner.py`)

A root daemon runs a job under the account that the job's owner was invited with, or else under the
host's `account` setting. Any other daemon runs a job under its own account, unless the job's owner
has ever offered it a runner. From then on that user's jobs run only in the runner, and wait while
it is away. Where users share an account, `confinement.py` says whose jobs are confined.

Runners come and go while their jobs run on. `host_side.py` stands in for an absent runner, and
`places.json` remembers where each user's jobs have run, so that their logs can be found later.
"""

import contextlib
import os
import socket
from functools import partial
from pathlib import Path

from gpubus.home.files import read_record, write_record
from gpubus.home.paths import Home
from gpubus.home.rootproof import make_root_secret, submitted_by_root
from gpubus.home.settings import HostSettings
from gpubus.messages import files, levels
from gpubus.messages.calls import ReadResult, Relay
from gpubus.messages.copies import CopyFolder, KeepFolders, Stage
from gpubus.messages.frames import (
    Body,
    Frame,
    LeaseGrant,
    OfferRunner,
    ReadLog,
    Refused,
    RunnerLine,
)
from gpubus.messages.hosts import Unconfined
from gpubus.messages.members import is_name, member_of
from gpubus.messages.records import Record
from gpubus.messages.streams import OpenTunnel, Packet, TunnelClosed
from gpubus.model.effects import Send
from gpubus.model.errors import GpubusError
from gpubus.services.host import records
from gpubus.services.host.accounts.confinement import Trust, policy_of
from gpubus.services.host.accounts.host_side import RemoteWorkshop, failure_of, new_slot
from gpubus.services.host.accounts.needed_folders import NeededFolders
from gpubus.services.host.accounts.prune_tally import PruneTallies
from gpubus.services.host.accounts.runner_socket import RunnerSocket
from gpubus.services.host.accounts.spawn import spawn_runner
from gpubus.services.host.records import OWN_PLACE
from gpubus.services.host.workshop import start_faults
from gpubus.services.host.workshop.facts import REF_BITS, HostFacts
from gpubus.services.host.workshop.files.file_server import FileRequest, has_files_for
from gpubus.services.host.workshop.processes.keepers import KeeperPool
from gpubus.services.host.workshop.workshop import HostLink, Workshop

ACCOUNT_PREFIX = "account:"
RUNNER_PREFIX = "runner:"


class _StoredPlaces(Record, frozen=True, kw_only=True):
    """A host's `places.json`."""

    # By user: the runners in which that user's jobs have run, the latest first.
    places: dict[str, tuple[str, ...]]


class Workshops:
    """All the workshops of one host: its own, and one for each runner. `admin` is its own user."""

    def __init__(
        self,
        admin: str,
        settings: HostSettings,
        facts: HostFacts,
        pool: KeeperPool,
        needed: NeededFolders,
        host_link: HostLink,
        home: Home,
    ) -> None:
        self._admin = admin
        self._settings = settings
        self._is_root = os.getuid() == 0
        self._trust = Trust(home, settings, is_root=self._is_root)
        facts = facts._replace(confinement=policy_of(home, settings, is_root=self._is_root))
        self._facts = facts
        self._pool = pool
        self._host_link = host_link
        self._send_to_bus = host_link.send
        self._own = Workshop(facts._replace(slot=new_slot()), pool, self._host_link_for(OWN_PLACE))
        self._needed = needed
        self._own.keep_folders(needed.latest)
        self._accounts_folder = Path(settings.accounts_dir, facts.ledger)
        self._places_path = pool.folder / "places.json"
        self._places: dict[str, tuple[str, ...]] = {}
        if self._places_path.exists():
            self._places = read_record(self._places_path, _StoredPlaces).places
        self._remotes: dict[str, RemoteWorkshop] = {}  # By place.
        self._runner_sockets: dict[str, RunnerSocket] = {}  # By user.
        self._prunes = PruneTallies()
        self._told_unconfined: Unconfined | None = None
        if self._is_root:
            make_root_secret()

    def close(self) -> None:
        for runner_socket in self._runner_sockets.values():
            runner_socket.close()
        self._own.close()
        for remote in self._remotes.values():
            remote.close()

    def place_of(self, grant: LeaseGrant) -> str:
        """Return the place of the workshop that should run the grant."""
        if grant.runs_our_own_code():
            return OWN_PLACE
        if not self._is_root:
            return self._own_runner_of(grant.user) or OWN_PLACE
        if submitted_by_root(grant, self._admin):
            return OWN_PLACE
        return ACCOUNT_PREFIX + (grant.account or self._settings.account)

    def away(self) -> records.RunnersAway:
        """Return the event that lists the users whose own runners cannot take a job now."""
        if self._is_root:
            return records.RunnersAway(())
        users = []
        for user in sorted(self._places):
            if place := self._own_runner_of(user):
                remote = self._remotes.get(place)
                if remote is None or not remote.is_attached() or remote.state.closing:
                    users.append(user)
        return records.RunnersAway(tuple(users))

    def tell_of_trust(self) -> None:
        """Tell the core whose jobs are not confined, if that has changed."""
        unconfined = self._trust.unconfined(filter(self._own_runner_of, self._places))
        if unconfined != self._told_unconfined:
            self._told_unconfined = unconfined
            self._host_link.post(records.TrustChanged(unconfined))

    def transfers(self) -> int:
        """Return how many transfers the workshops have yet to finish, to the Store or from it."""
        return self._own.transfers() + sum(
            remote.state.uncopied for remote in self._remotes.values()
        )

    def act(self, action: records.Work) -> None:
        if isinstance(action, records.ServeFrame):
            self._serve(action.request)
            return
        lease = action.lease
        if isinstance(action, records.StartJob):
            is_confined = self._trust.confines(action.grant, is_shared=self._is_shared(lease))
            is_confined = is_confined and not lease.synthetic
            if is_confined != action.grant.is_confined:
                action = action._replace(grant=action.grant._replace(is_confined=is_confined))
        if lease.place == OWN_PLACE:
            self._own.act(action)
            return
        remote = self._remote(lease.place)
        try:
            if lease.place.startswith(ACCOUNT_PREFIX):
                self._remember(lease.user, lease.place)
            self._attach(lease.place)
        except (GpubusError, OSError) as error:
            if isinstance(action, records.StartJob):
                outcome = start_faults.outcome_of(error, action.grant)
                self._host_link.post(records.JobExited(number=lease.number, outcome=outcome))
                return
        remote.act(action)

    def tidy(self) -> None:
        """Give up absent runners' dead jobs, and start again any runner of ours that has jobs."""
        self.tell_of_trust()
        for place, remote in self._remotes.items():
            remote.give_up_dead_jobs()
            if remote.running:
                self._try_to_attach(place)

    def _is_shared(self, lease: records.LeaseRecord) -> bool:
        """Return whether the lease runs under an account that others use too."""
        shared_place = ACCOUNT_PREFIX + self._settings.account if self._is_root else OWN_PLACE
        return lease.place == shared_place

    def _own_runner_of(self, user: str) -> str | None:
        """Return the place of the user's own runner, if that is where their jobs go."""
        places = self._places.get(user)
        return places[0] if places and places[0].startswith(RUNNER_PREFIX) else None

    def _remote(self, place: str) -> RemoteWorkshop:
        if place not in self._remotes:
            remote = RemoteWorkshop(
                self._facts, self._host_link_for(place), lambda: self._host_link.post(self.away())
            )
            remote.users = {user for user, theirs in self._places.items() if place in theirs}
            remote.keep_folders(self._needed.latest)
            self._remotes[place] = remote
        return self._remotes[place]

    def _attach(self, place: str) -> RemoteWorkshop:
        """Start an account's runner if it is not running. A user's own runner connects itself."""
        remote = self._remote(place)
        if self._is_root and place.startswith(ACCOUNT_PREFIX) and not remote.is_attached():
            log = self._pool.folder / "runners.log"
            account = place.removeprefix(ACCOUNT_PREFIX)
            remote.attach(spawn_runner(account, self._accounts_folder, self._pool.children, log))
        return remote

    def _try_to_attach(self, place: str) -> RemoteWorkshop | None:
        """Return the place's workshop if its runner is connected, or can be started."""
        with contextlib.suppress(GpubusError, OSError):
            remote = self._attach(place)
            return remote if remote.is_attached() else None
        return None

    def _remember(self, user: str, place: str) -> None:
        """Make this place the user's latest."""
        places = tuple(dict.fromkeys((place, *self._places.get(user, ()))))
        if places != self._places.get(user):
            write_record(self._places_path, _StoredPlaces(places=self._places | {user: places}))
            self._places[user] = places
            self._remote(place).users.add(user)

    def _place_with_files(self, request: FileRequest) -> str:
        """Return the place that has the requested files, or else the user's latest place.

        A user's account can change, so their jobs may be in several places. Root can look in each
        account's folder, but no daemon can look in the home of a user's own runner.
        """
        places = self._places.get(request.user)
        if not places or has_files_for(self._pool.folder, request):
            return OWN_PLACE
        for place in places:
            folder = self._accounts_folder / place.removeprefix(ACCOUNT_PREFIX)
            if place.startswith(ACCOUNT_PREFIX) and has_files_for(folder, request):
                return place
        return places[0]

    def _serve(self, frame: Frame) -> None:
        request = frame.body
        if isinstance(request, OfferRunner):
            self._send_to_bus(Send(frame.src, self._on_offer(frame, request), frame.ref))
        elif isinstance(request, files.Prune):
            self._prune(frame, request.user)
        elif isinstance(request, KeepFolders):
            self._needed.on_keep(request)
            self._own.keep_folders(request)
            for remote in self._remotes.values():
                remote.keep_folders(request)
        elif isinstance(request, CopyFolder | Stage):
            self._serve_the_scheduler(frame, request)
        elif isinstance(request, FileRequest):
            self._serve_files(frame, request)
        elif isinstance(request, OpenTunnel):
            self._open_tunnel(frame, request)
        elif isinstance(request, Packet | TunnelClosed):
            self._serve_a_tunnel(frame)
        else:  # This answers a call, and the ref says which workshop made that call.
            (self._remote_by_ref(frame.ref) or self._own).act(records.ServeFrame(frame))

    def _remote_by_ref(self, ref: int) -> RemoteWorkshop | None:
        return next((each for each in self._remotes.values() if each.slot == ref >> REF_BITS), None)

    def _open_tunnel(self, frame: Frame, request: OpenTunnel) -> None:
        for remote in self._remotes.values():
            if lease := remote.running.get(request.number):
                remote.open_tunnel(frame, lease.user)
                return
        self._own.act(records.ServeFrame(frame))

    def _serve_a_tunnel(self, frame: Frame) -> None:
        """Pass on a tunnel's frame. The host's own workshop says so if the tunnel is gone."""
        remote = self._remote_by_ref(frame.ref)
        if remote and remote.is_attached() and member_of(frame.src) in remote.users:
            remote.act(records.ServeFrame(frame))
        else:
            self._own.act(records.ServeFrame(frame))

    def _serve_the_scheduler(self, frame: Frame, request: CopyFolder | Stage) -> None:
        if isinstance(request, CopyFolder):
            place = self._place_with_files(request)
        else:
            place = self._likely_place(request)
        if place == OWN_PLACE:
            self._own.act(records.ServeFrame(frame))
        elif remote := self._try_to_attach(place):
            with contextlib.suppress(OSError):
                if request.user not in remote.users:
                    self._remember(request.user, place)
            remote.serve_the_scheduler(frame, request)
        else:
            error = f"the runner of {request.user} on {self._facts.name} is not running"
            self._send_to_bus(Send(frame.src, failure_of(request, error), frame.ref))

    def _likely_place(self, stage: Stage) -> str:
        """Return where the job that is being staged will run. If not there, it downloads again."""
        if not self._is_root:
            return self._own_runner_of(stage.user) or OWN_PLACE
        if stage.account:
            return ACCOUNT_PREFIX + stage.account
        if places := self._places.get(stage.user):
            return places[0]
        return OWN_PLACE if stage.user == self._admin else ACCOUNT_PREFIX + self._settings.account

    def _serve_files(self, frame: Frame, request: FileRequest) -> None:
        place = self._place_with_files(request)
        if place == OWN_PLACE:
            self._own.act(records.ServeFrame(frame))
        elif remote := self._try_to_attach(place):
            can_relay = levels.RELAYS.is_known_at(remote.state.level)
            if can_relay or not isinstance(request, Relay | ReadResult):
                remote.act(records.ServeFrame(frame))
        elif not _will_be_repeated(request):
            message = f"the runner of {request.user} on {self._facts.name} is not running."
            refusal = Refused(message=f"{message}\nStart it there: gpubus up")
            self._send_to_bus(Send(frame.src, refusal, frame.ref))

    def _prune(self, frame: Frame, user: str | None) -> None:
        """Ask each workshop that has yet to answer this request, which may be a resent one."""
        tally = self._prunes.find(frame.src, frame.ref)
        if tally is None:
            owners = self._places.keys() if user is None else [user]
            places = {place for owner in owners for place in self._places.get(owner, ())}
            tally = self._prunes.begin(
                frame.src, frame.ref, [OWN_PLACE, *filter(self._try_to_attach, places)]
            )
        if not tally.awaited:
            self._send_to_bus(Send(frame.src, tally.total, frame.ref))
        for place in list(tally.awaited):
            workshop = self._own if place == OWN_PLACE else self._try_to_attach(place)
            if workshop:
                workshop.act(records.ServeFrame(frame))
            else:
                message = f"a runner on {self._facts.name} stopped while it was pruning."
                refusal = Refused(
                    message=f"{message}\nStart it there with `gpubus up`, and prune again."
                )
                self._send_to_bus(Send(frame.src, refusal, frame.ref))

    def _host_link_for(self, place: str) -> HostLink:
        return self._host_link._replace(send=partial(self._send_from, place))

    def _send_from(self, place: str, send: Send) -> None:
        """Send a workshop's frame. Answers to a prune are added up, and sent as one."""
        if not isinstance(send.body, files.Pruned):
            self._send_to_bus(send)
        elif (tally := self._prunes.find(send.dst, send.ref)) and place in tally.awaited:
            tally.add(place, send.body)
            if not tally.awaited:
                self._send_to_bus(send._replace(body=tally.total))

    def _on_offer(self, frame: Frame, offer: OfferRunner) -> Body:
        """Open a socket for a user's runner to connect to, and return the answer that names it."""
        user = member_of(frame.src)
        if self._is_root or not is_name(offer.home):
            return Refused(message=f"{self._facts.name} needs no runner.")

        def attach(connection: socket.socket) -> None:
            place = f"{RUNNER_PREFIX}{user}:{offer.uid}:{offer.home}"
            self._remember(user, place)
            self._remote(place).attach(connection)
            self.tell_of_trust()

        if runner_socket := self._runner_sockets.pop(user, None):
            runner_socket.close()
        runner_socket = RunnerSocket(offer.uid, attach)
        self._runner_sockets[user] = runner_socket
        return RunnerLine(address=runner_socket.address, uid=os.getuid(), ledger=self._facts.ledger)


def _will_be_repeated(request: FileRequest) -> bool:
    """Return whether the sender waits through an outage. A refusal would end that wait."""
    if isinstance(request, ReadLog):
        return request.follow
    return isinstance(request, Relay | ReadResult)
