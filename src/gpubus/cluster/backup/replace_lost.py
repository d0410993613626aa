"""`up --replace-lost`: lets a head that has no backup go on without the files that it has lost."""

from gpubus.cluster.boot import lifecycle
from gpubus.cluster.local.lost_files import cost_of_replacing, lost_files
from gpubus.cluster.local.nodes import nodes_of
from gpubus.cluster.local.provision import provision
from gpubus.cluster.local.settings_file import Draft
from gpubus.home.files import expect_new_database, write_record
from gpubus.home.keys import KeyPair, ensure_key
from gpubus.home.paths import Home
from gpubus.messages.members import SCHEDULER, STORE
from gpubus.messages.recovery import Rollback
from gpubus.runtime.head_copy.install import install_parts
from gpubus.runtime.head_copy.layout import copy_privately, small_files


def replace_lost_files(home: Home) -> str:
    """Stop the services, put new files in the place of lost ones, and return what to tell."""
    losses = lost_files(home)
    if not losses:
        return "this home has lost no file, so none is replaced."
    lost_paths = {loss.path for loss in losses}
    settings = Draft(home).before

    def fill(draft: Home) -> None:
        for name, path in small_files(home).items():
            if path not in lost_paths:
                copy_privately(path, draft.state / name)
        for loss in losses:
            if loss.part == "key":
                is_the_users = loss.path == home.user_key
                path = draft.user_key if is_the_users else draft.node_key(loss.path.stem)
                write_record(path, KeyPair.new())
        if home.journal in lost_paths:
            expect_new_database(draft.journal)
            # An empty journal is the oldest copy of all: the scheduler must ask what has run.
            write_record(draft.rollback_notice, Rollback(cause="new journal"))
        if home.shelf in lost_paths:
            expect_new_database(draft.shelf)
        for name in (SCHEDULER, STORE):  # Or the draft would get a new database for each.
            ensure_key(draft.node_key(name))
        provision(draft, settings, nodes_of(settings, home.settings))

    lifecycle.stop(home)
    set_aside = install_parts(home, fill, reason="replacing")
    names = ", ".join(loss.path.name for loss in losses)
    kept = f"\nWhat was left of the old is in {set_aside}." if set_aside else ""
    return f"made anew: {names}. So {cost_of_replacing(home, losses)}.{kept}"
