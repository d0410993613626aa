"""The two scheduling decisions: which job goes first, and which host gets it."""
