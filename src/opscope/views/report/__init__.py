"""One self-contained HTML page for a recording, or for the difference between two."""
