"""What an origin is, and the table of what can cause one."""
