"""The step that trains, and the loop around it."""
