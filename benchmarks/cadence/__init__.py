"""Cadence beside one fast rank and DistributedDataParallel, on Fashion-MNIST."""
