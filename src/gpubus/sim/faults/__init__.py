"""The fault simulation: the real cores under every kind of fault, with safety checked throughout.

Each seed makes one `Trial`: a small random cluster, with random work. For a while a `Storm` damages
its frames and crashes its nodes. Then the storm stops, and every job must come to an end. A `Judge`
checks the promises all along, such as that no job runs twice unasked. Every third seed makes a
`DisasterTrial` instead, which also rolls journals back, deletes ledgers and takes over.
Either kind may be **mixed**: its GPUs are of several models, and its jobs are moved and paused.

`python -m gpubus.sim.faults --seeds 10000` runs many seeds. A failure names its seed.
"""
