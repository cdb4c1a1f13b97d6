"""Graph capture and replay. A captured op does nothing, and a replay runs its kernels without the dispatcher."""

import contextlib

from accelerator import queues


class Graph:
    def __init__(self, num_rng_states=None):
        self.launches = []  # each returns the work to queue
        self.streams = []
        self.spoilt = False

    def join(self, stream):
        stream.graph = self
        self.streams.append(stream)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if queues.current_stream() is queues.default_stream():
            raise RuntimeError("graphs must be captured on a non-default stream")
        self.launches = []
        self.join(queues.current_stream())
        queues.captures.append(self)

    def capture_end(self):
        queues.captures.remove(self)
        while self.streams:
            self.streams.pop().graph = None
        if self.spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        for launch in self.launches:
            queues.current_stream().put(launch())


@contextlib.contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    queues.synchronize()
    with queues.on_stream(stream or queues.Stream()):
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
