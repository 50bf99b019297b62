"""JSON text, and escaping logged text for pages and terminals."""
