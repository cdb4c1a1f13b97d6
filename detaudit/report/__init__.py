"""The report's data, and one renderer for each format."""
