"""What gpubus keeps on a machine: paths, keys, settings and logs."""
