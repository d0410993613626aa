"""Real processes run jobs under seeded faults, and a checker judges from the jobs' own records."""
