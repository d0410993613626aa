"""A mutation fuzzer for what reads outside input."""
