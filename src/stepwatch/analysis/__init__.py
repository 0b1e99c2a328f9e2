"""Statistics over saved runs. Pure functions, with no clock."""
