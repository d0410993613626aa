"""The asyncio shell that carries out a core's effects."""
