"""Code that runs inside jobs. Only this package imports torch."""
