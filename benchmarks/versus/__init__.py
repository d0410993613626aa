"""gpubus beside HyperQueue, Ray and Slurm, interleaved in one run on the same commands.

Each contender (`with_*`) is driven by an `agent`, a process in namespaces of its own. The `arena`
gives the agents turns, `measures` makes rows of their samples, and `table` and `plot` show those.
The agents of peers run in the peers' environment, so what they import must not need gpubus.
"""
