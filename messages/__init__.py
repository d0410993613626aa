"""What crosses the bus: frames, the records inside them, and their msgpack codec."""
