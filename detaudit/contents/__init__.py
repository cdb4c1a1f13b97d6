"""What a file holds, apart from its container's bookkeeping.

`reading` takes a file apart, and `parts` compares and shows the pieces. Nothing here imports torch, or runs code that a
file names.
"""
