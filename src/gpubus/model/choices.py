"""The names of the scheduling policies, for settings and flags. The first is the default."""

QUEUE_ORDERS = ("fifo",)
PLACEMENTS = ("least-loaded", "round-robin", "first-fit")
