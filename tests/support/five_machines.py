"""A head and a laptop on one subnet, two hosts on another, and a gateway that is on both."""

from contextlib import contextmanager
from types import SimpleNamespace

from support.machines import Site
from support.waiting import until

NEAR, FAR = 1, 2
BOTH_UP = {"gpu1": "up", "gpu2": "up"}


@contextmanager
def five_machines(failover_term="4s", tools_folder=None):
    """Only gpu1 has a root host. Everything else is run by ordinary accounts."""
    with Site() as site:
        head, laptop = site.add_machine("head", NEAR), site.add_machine("laptop", NEAR)
        gateway = site.add_machine("gateway", NEAR, FAR)
        gpu1, gpu2 = site.add_machine("gpu1", FAR), site.add_machine("gpu2", FAR)
        admin, ada = head.add_account("admin"), laptop.add_account("ada")
        janitor = gateway.add_account("lab")

        admin.configure(f'[scheduler]\nfailover_term = "{failover_term}"\n')
        admin.ok("up", "--listen", head.addresses[NEAR], "--no-host")
        janitor.ok("join", admin.invite("--router", "gw"))
        janitor.ok("vlan", "add", 20, "--listen", gateway.addresses[FAR])
        host_owners = (gpu1.root, gpu2.add_account("lab"))
        for account in (ada, *host_owners) if tools_folder else ():
            account.env["PATH"] += f":{tools_folder}"
        for owner in host_owners:
            token = admin.invite("--host", owner.machine.name, "--vlan", 20)
            owner.ok("join", token, "--emulate-gpus", 2)
        ada.ok("join", admin.invite("--user", "ada"))
        until(lambda: ada.host_states() == BOTH_UP)

        machines = {each.name: each for each in (head, laptop, gateway, gpu1, gpu2)}
        yield SimpleNamespace(site=site, admin=admin, ada=ada, hosts=(gpu1, gpu2), **machines)
