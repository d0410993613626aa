"""`gpubus doctor`: what is wrong with this machine or its cluster, and how to fix it."""
