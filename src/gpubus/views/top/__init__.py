"""`gpubus top`."""
