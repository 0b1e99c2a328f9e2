"""Settings, runs and their files."""
