"""Runs jobs under other accounts than the host daemon's, each through a runner process."""
