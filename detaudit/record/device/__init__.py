"""Models a CUDA device for the recorder: its streams, the waits between them, and graph capture.

In come the program's waits and the memory that each op uses. Out come two answers: whether two uses of memory are in
order, which `watch/races.py` needs to find missing waits, and when the recorder may read a tensor. Read `order.py` and
`uses.py` first, then `streams.py`, which ties the parts together.

`wait_calls.py` and `engine.py` learn of waits. `cross_stream.py` and `shared_memory.py` cover uses of memory that no op
shows. `missing_waits.py` reports a missing wait, with the code that would add it.
"""
