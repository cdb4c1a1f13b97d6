"""Learns of each change to a file before it happens: from the kernel, or else from the program itself."""
