"""Running tasks, caching their results and committing the output folder."""
