"""From source files to decoded records, the same for every format."""
