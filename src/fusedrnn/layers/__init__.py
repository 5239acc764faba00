"""The layers that users hold: their parameters, and every check of their arguments."""
