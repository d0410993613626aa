"""The JobClient: submits jobs, follows them and measures their JCT."""
