"""The Store: keeps snapshots until their jobs have run, and copies of jobs' logs."""
