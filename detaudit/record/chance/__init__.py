"""What can be the same in a few runs by chance: the order of a small set, and the outcome of an unseeded draw."""
