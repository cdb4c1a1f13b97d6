"""The plugin for forecasts."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from detaudit.features import FORECAST
from detaudit.record.forecast.redirect import Redirect, cuda_on_cpu
from detaudit.record.plugins import CorePlugin
from detaudit.trace.notes import End
from detaudit.trace.plan import ForecastRun, Plan

if TYPE_CHECKING:
    from detaudit.record.core import Core


class ForecastPlugin(CorePlugin):
    """Sends calls for CUDA to the CPU if there is no GPU, and follows on which device each tensor would be."""

    def __init__(self, core: "Core") -> None:
        super().__init__(core)
        if core.log.plan.setup.forecast:
            core.log.need(FORECAST)
        self._redirect: Redirect | None = None

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return bool(plan.setup.forecast) or isinstance(plan.kind, ForecastRun)

    def install(self, undo: ExitStack) -> None:
        plan = self.host.log.plan
        if plan.setup.forecast and not torch.cuda.is_available():
            self._redirect = undo.enter_context(cuda_on_cpu())
        if isinstance(plan.kind, ForecastRun):
            self.host.placement.install(undo, self._redirect)

    def write_notes(self, end: End) -> None:
        if self._redirect and self._redirect.count:
            self.host.remark("there is no GPU here, so the program's calls for CUDA were sent to the CPU")
