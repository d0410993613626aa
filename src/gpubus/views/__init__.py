"""The live views: `top` in a terminal, and the dashboard in a browser."""
