"""Statistics, parity, plots and pages, all drawn from a run's events."""
