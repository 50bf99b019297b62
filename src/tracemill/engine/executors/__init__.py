"""Where tasks run: in local processes or on Ray."""
