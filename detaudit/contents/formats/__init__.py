"""One reader for each format. `table` tells which one a file needs."""
