"""Managers: decide what to measure next, and start the workers that do it. No torch here."""
