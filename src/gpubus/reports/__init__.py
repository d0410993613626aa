"""Statistics, parity checks, plots and pages, all drawn from a run's events.

`folder` reads and writes a run. A cluster's run becomes a `History`, which `summary` turns into
numbers, `figures` into words and `charts` into pictures, for the `page`. `learning` and
`learning_page` do the same for a federated or split run, and `training` for a cadence run.
`comparison` sets queue orders side by side, and `clusters/` does that for clusters.
"""
