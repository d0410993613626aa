"""What federated and split runs share: a config, a script, a hub, its spokes and the desk.

The **desk** is the command that the user runs. It starts the parts, keeps the run folder, and gives
a restarted hub its checkpoint. So no part needs a disk, and a hub may come back on any host.
"""
