"""What a host does while it is the standby: it keeps a copy of the head, and the roster."""
