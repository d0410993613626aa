"""The same cores as a real cluster's, on a virtual clock and network."""
