"""The services. Each is a pure core inside a shell, and none imports another."""
