"""Federated training. `aggregator.py` and `selection.py` decide; the rest carry it out."""
