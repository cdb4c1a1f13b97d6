"""Records the collectives of `torch.distributed`: what each rank sends, and what it gets once the work is done.

In come the ops from the dispatch mode, and the program's waits on handles and futures. Out go two events for each
collective, its call and its delivery, and the streams and memory that the search for missing waits needs. Read
`recording.py` first.

A *handle* is the `torch.distributed.Work` that a call returns. A call is *pending* until its delivery is recorded.
"""
