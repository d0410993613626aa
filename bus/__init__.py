"""The VlanBus, and the port that connects a node to it."""
