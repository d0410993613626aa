"""The Scheduler: queues jobs, grants leases and keeps the journal."""
