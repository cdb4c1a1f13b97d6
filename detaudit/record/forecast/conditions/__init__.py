"""The conditions of the table of known ops, evaluated on the real arguments of a call."""
