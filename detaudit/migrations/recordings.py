"""The migrations of a recording's manifest and traces.

A trace can be larger than memory, so its migration is a generator: it takes the raw batches one at a time, and yields
them in the next version's form. Names and positions are spelled out here, since those of `detaudit.trace` may change.
"""

import base64
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

Fields = dict[str, Any]
Batches = Iterator[Fields]
# An event is the list [site, step, constants, inputs, outputs].
RawEvent = list[Any]
_SITE = 0
_STEP = 1
_OUTPUTS = 4


class Lack(Enum):
    """Something that an older recorder did not record. `compare/overlap.py` takes it out of the other run as well."""

    # These are all the values of results except their main tensors; see `Site.is_main`.
    MINOR_RESULTS = auto()
    # The trace has the events of a CUDA graph's capture instead, with no fingerprints.
    GRAPH_REPLAYS = auto()
    # These are the outputs of collectives.
    DELIVERIES = auto()
    # The trace has only some of the numbers, texts and containers in a save.
    SAVED_PLAIN_VALUES = auto()
    # These are the results that had to wait for a collective; see `Site.late`.
    LATE_RESULTS = auto()


# A trace that lacks replays has a `not_compared` note with this text if its process captured a graph.
CAPTURE_NOTE = "ops inside a CUDA graph, whose replays dispatch nothing"


def complete_manifest(manifest: Fields) -> Fields:
    """Migrate a manifest to version 2, in which no field but `sizes` is optional."""
    return {"depth": "ops", "ops_from": None, "clock": ""} | manifest


def trace_version(header: Fields) -> object:
    """Return the version that a trace claims. Versions 1 to 5 all call themselves 1, and differ in their `revision`."""
    if header.get("version") == 1:
        return header.get("revision", 1)
    return header.get("version")


def add_call_identities(batches: Batches) -> Batches:
    """Migrate a trace to version 4, in which a collective's last output identifies it. No sender is known."""
    sites: list[Fields] = []
    for batch in batches:
        sites += batch["sites"]
        for event in batch["events"]:
            if sites[event[_SITE]]["kind"] == "collective":
                event[_OUTPUTS].append([0, 0, 0, -1])
        yield batch


def drop_labels(batches: Batches) -> Batches:
    """Migrate a trace to version 5, which has no results with the role `label`.

    Labels were the saved values that seemed only to describe a run, such as its time, and were never compared.
    """
    is_label: list[bool] = []
    for batch in batches:
        is_label += [site["kind"] == "result" and site["op"] == "label" for site in batch["sites"]]
        kept = [event for event in batch["events"] if not is_label[event[_SITE]]]
        if len(kept) < len(batch["events"]):
            text = "saved values that an older recording took for times or names"
            batch["notes"].append({"note": "not_compared", "text": text})
        yield batch | {"events": kept}


def describe_results_and_merge_saves(batches: Batches) -> Batches:
    """Migrate a trace to version 6, in which a site has every field and no `revision`, and a save is one event."""
    merger = _SaveMerger()
    for batch in batches:
        sites = [_described(site) for site in batch["sites"]]
        yield merger.merged(batch | {"sites": sites})
    yield merger.last_batch()


def _described(site: Fields) -> Fields:
    """Return a site that states the facts for which its revision stood.

    A site's revision was the first version that recorded such an event.
    """
    site = {"model": None, "calls": [], "replayed": False, "shallow": None} | site
    revision = site.pop("revision", 1)
    site |= {"tensor_count": 0, "incidental": False, "late": False}
    if site["kind"] != "result":
        return site
    site["late"] = revision == 5
    # Any other result of revision 2 is the part of a value or a save that lies beside the counted tensors.
    site["incidental"] = revision == 2 and site["op"] in ("read", "gradient", "parameter")
    if revision != 2 or site["incidental"]:
        site["tensor_count"] = len(site["names"])
    return site


class _SaveMerger:
    """Joins the two events of a save. The first has the entries of a checkpoint, and the second all the rest.

    A merged save needs a site of its own, so the sites are numbered anew. Pooled saves stay in two parts, since the
    events of several threads interleave. That is harmless, because pooled saves are compared part by part.
    """

    def __init__(self) -> None:
        self._old_sites: list[Fields] = []
        self._new_sites: list[Fields] = []
        # This has the new number of each old site.
        self._numbers: list[int] = []
        # This has the number of the merged site for each pair of old sites.
        self._merged_numbers: dict[tuple[int, int], int] = {}
        # A packed event may leave out its forms, so each old site's latest forms are remembered.
        self._forms: dict[int, list[int]] = {}
        # This first part of a save waits for the next event, which may be in a later batch.
        self._waiting: RawEvent | None = None

    def merged(self, batch: Fields) -> Fields:
        """Take in the next batch, and return it with its saves merged."""
        sites_before = len(self._new_sites)
        self._old_sites += batch["sites"]
        self._numbers += [self._add_site(site) for site in batch["sites"]]
        for note in batch["notes"]:
            for name in note.keys() & {"site", "earlier"}:
                note[name] = self._numbers[note[name]]
        events: list[RawEvent] = []
        for event in batch["events"]:
            events += self._take(event)
        return batch | {"sites": self._new_sites[sites_before:], "events": events}

    def last_batch(self) -> Fields:
        """Return a batch with the save that is still waiting at the end of the trace, if there is one."""
        return {"frames": [], "sites": [], "notes": [], "events": list(self._release())}

    def _take(self, event: RawEvent) -> Iterator[RawEvent]:
        """Take in one event, and yield those that are complete."""
        site = self._old_sites[event[_SITE]]
        if site["pooled"]:
            yield self._renumbered(event)
            return
        is_save = site["kind"] == "result" and site["op"] == "saved"
        if is_save:
            event = self._unpacked(event)
        if is_save and self._waiting and self._continues(self._waiting, event):
            yield self._joined(self._waiting, event)
            self._waiting = None
            return
        yield from self._release()
        if is_save and site["tensor_count"]:
            self._waiting = event
        else:
            yield self._renumbered(event)

    def _release(self) -> Iterator[RawEvent]:
        """Yield the waiting event as it is, since its save has no second part."""
        if self._waiting:
            yield self._renumbered(self._waiting)
        self._waiting = None

    def _continues(self, first: RawEvent, second: RawEvent) -> bool:
        """Return whether two events of saves, which follow each other, are the parts of one save."""
        first_site = self._old_sites[first[_SITE]]
        second_site = self._old_sites[second[_SITE]]
        is_bare_tensor = first_site["names"] == [""]
        if is_bare_tensor or second_site["tensor_count"]:
            return False
        return bool(first_site["stack"] == second_site["stack"] and first[_STEP] == second[_STEP])

    def _joined(self, first: RawEvent, second: RawEvent) -> RawEvent:
        first_number, step, _, tensors, _ = first
        second_number, _, structure, other_values, _ = second
        key = (first_number, second_number)
        if key not in self._merged_numbers:
            site = self._old_sites[first_number]
            names = site["names"] + self._old_sites[second_number]["names"]
            self._merged_numbers[key] = self._add_site(site | {"names": names})
        return [self._merged_numbers[key], step, structure, tensors + other_values, []]

    def _unpacked(self, event: RawEvent) -> RawEvent:
        """Return the event with its values in a list, if they were packed into one text."""
        number, step, structure, inputs, forms = event
        if isinstance(inputs, list):
            return event
        if forms:
            self._forms[number] = forms
        data = base64.b64decode(inputs, validate=True)
        fingerprints = [int.from_bytes(data[start : start + 8], "little") for start in range(0, len(data), 8)]
        pairs = zip(fingerprints, self._forms[number], strict=True)
        values = [[fingerprint, 0, form, 0] for fingerprint, form in pairs]
        return [number, step, structure, values, []]

    def _renumbered(self, event: RawEvent) -> RawEvent:
        event[_SITE] = self._numbers[event[_SITE]]
        return event

    def _add_site(self, site: Fields) -> int:
        self._new_sites.append(site)
        return len(self._new_sites) - 1
