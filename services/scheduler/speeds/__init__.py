"""How fast each model of GPU is, in general and for each command. Start at `knowledge.py`."""
