"""Makes another machine the head: `gpubus takeover`, and the part that a restore shares."""
