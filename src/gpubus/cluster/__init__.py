"""Making, starting and supervising a cluster's services."""
