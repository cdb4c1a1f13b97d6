"""Notices a difference that is written into the weights of a trained model.

A time that is only printed or saved is harmless, but one that reaches a parameter is a fault. Mostly the model's next
output shows it. This catches the write that comes after the last output, just before the weights are saved.
"""

from detaudit.terms import Phase
from detaudit.trace.events import STORAGE, Event
from detaudit.trace.sites import Kind

_MAKERS = (Kind.OP, Kind.COMPILED, Kind.EMPTY, Kind.ENTRY, Kind.ADOPT)


class Weights:
    """Tracks the weights, taken to be the storages that the layers of a model with a backward pass have read."""

    def __init__(self) -> None:
        self._model_of_storage: dict[int, str | None] = {}
        self._trained_models: set[str | None] = set()

    def is_written_by(self, event: Event) -> bool:
        """Take in the next event, and return whether it writes to weights from outside their model."""
        site = event.site
        if site.kind not in _MAKERS:
            return False
        is_in_place = site.kind is Kind.OP and site.op.endswith("_")
        if site.module is not None:
            self._note_layer(event)
        elif is_in_place:
            return any(self._is_trained(value[STORAGE]) for value in event.outputs)
        if not is_in_place:
            # A new storage often gets the id of a dead one.
            for value in event.outputs:
                self._model_of_storage.pop(value[STORAGE], None)
        return False

    def _is_trained(self, storage: int) -> bool:
        return storage in self._model_of_storage and self._model_of_storage[storage] in self._trained_models

    def _note_layer(self, event: Event) -> None:
        if event.site.phase is Phase.BACKWARD:
            self._trained_models.add(event.site.model)
            return
        for value in event.inputs:
            self._model_of_storage[value[STORAGE]] = event.site.model
