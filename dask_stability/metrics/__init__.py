"""Scores: each is declared once, in `table`."""
