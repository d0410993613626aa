"""What the tests share: real clusters, a stub NVML library, and cores on a bench."""
