"""The client's side of files: taking a snapshot of a folder, and fetching a job's outputs."""
