"""Questions to a built folder: which traces it holds, where some text stands, and what changed since another."""
