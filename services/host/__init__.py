"""The GPUHost: offers a machine's GPUs and runs what it is granted."""
