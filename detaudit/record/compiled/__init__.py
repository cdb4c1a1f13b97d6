"""Records compiled code: `torch.compile` graphs, the kernels inside them, and the choices of autotuners.

In come the calls of Inductor's graphs and their generated code, reached through Inductor's private API. Out goes one
event for each call of a graph. Read `calls.py` first.

When the search looks inside a graph, each kernel gets events instead. For that, `provenance.py` writes comments
(`annotations.py`) into the generated code, `generated_code.py` reads them back, and `inside.py` runs the code line by
line.
"""
