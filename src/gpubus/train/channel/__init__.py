"""Messages between the parts of one run, over the bus. It needs no torch.

One part is the hub, and each of the others talks to it alone. All share one key, which lets them
address each other and nobody else.
"""
