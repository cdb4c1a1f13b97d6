"""The code that runs in the same process as the model: it loads the model, makes its inputs and runs its loop.

A spec and a `Run` come in, and the recorder is told of each step and result through a `Watcher`. `worker.py` is the
entry point of the process. Read `job.py` first, and then `loops.py`.
"""
