"""Copies of a head: making one while the head runs, checking one, and installing one in a home."""
