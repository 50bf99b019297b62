"""The functions that a user gives to `--transform` and `--score`."""
