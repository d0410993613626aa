"""Backups of a head: the archive, the backups that a head makes by itself, and restoring one."""
