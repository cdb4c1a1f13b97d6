"""The plugin for streams, waits and CUDA graphs."""

from contextlib import ExitStack

import torch

from detaudit.features import CUDA, FORECAST
from detaudit.record.device.wait_calls import WaitCalls
from detaudit.record.plugins import CorePlugin
from detaudit.trace.notes import End, SeveralStreams


class DevicePlugin(CorePlugin):
    """Every run has this plugin. Its hooks go in only once the program starts CUDA."""

    def install(self, undo: ExitStack) -> None:
        streams = self.host.streams
        if self.host.log.plan.records_ops:
            streams.on_start.append(lambda backend: WaitCalls(streams, backend).install(undo))
        self.host.graphs.install(undo)
        # This comes last, since it runs `on_start` at once if CUDA has started already.
        streams.install(undo)

    def write_notes(self, end: End) -> None:
        log = self.host.log
        streams = self.host.streams
        if torch.cuda.is_initialized():
            log.needed += [CUDA, FORECAST]
        has_checked_every_step = streams.tracks and end.in_depth is None
        if streams.may_race and not has_checked_every_step:
            log.note(SeveralStreams())
