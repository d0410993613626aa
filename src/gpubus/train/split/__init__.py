"""Split learning: clients keep their data and the first layers, and a server has the rest."""
