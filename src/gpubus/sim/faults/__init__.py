"""The fault simulation: the real cores under every misfortune, with safety checked throughout.

`python -m gpubus.sim.faults --seeds 10000` runs many seeds. A failure names its seed.
"""
