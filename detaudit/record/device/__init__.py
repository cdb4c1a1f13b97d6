"""Models a CUDA device for the recorder: its streams, the waits between them, and graph capture.

In come the program's waits and the memory that each op uses. Out come two answers: whether two uses of memory are in
order, which `watch/races.py` needs to find missing waits, and when the recorder may read a tensor. Read `order.py` and
`uses.py` first, then `streams.py`, which ties the parts together.
"""
