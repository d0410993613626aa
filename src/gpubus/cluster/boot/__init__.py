"""Starts a home's services when the machine boots."""
