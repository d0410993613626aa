"""Installs or upgrades a whole cluster over ssh."""
