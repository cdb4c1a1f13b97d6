"""The table of rules that set a result aside. A result that is not equal, and that meets none of them, differs.

No rule looks at what a key, file or function is called.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from detaudit.causes.origin import Origin, Symptom
from detaudit.compare.account import Fate
from detaudit.compare.results.libraries import is_housekeeping
from detaudit.terms import READ_OR_SAVED, Role
from detaudit.trace.sites import Site

_MAY_BE_TIMES = (Symptom.ENTRY, Symptom.CONSTANT, Symptom.UNTRACED, Symptom.RECEIVED, Symptom.UNLOCATED)


@dataclass(frozen=True, kw_only=True)
class TwoRuns:
    """What the rules know of the two runs as a whole."""

    # The program runs its own loop, so it may warm up, evaluate, or log by the clock.
    infers_steps: bool
    # The second run has read files that an earlier one wrote.
    is_warm: bool = False
    # What is printed or written is known to differ. None means that it is not compared.
    output_differs: bool | None = None
    # What is printed or written differs, but perhaps only because it holds the time.
    is_unsettled: bool = False
    # The runs are recordings, so no run with a replayed clock can settle that.
    cannot_replay: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Lone:
    """What is known of a result that only one run has."""

    in_first: bool = False
    # The other run had been stopped by then.
    is_after_cut: bool = False
    is_in_loader: bool = False
    # The other run has the result's process.
    has_process: bool = True
    # The other run has made a different value in its place.
    has_counterpart: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class Unequal:
    """A result that is not equal in the two runs."""

    site: Site
    runs: TwoRuns
    # This is set if only one run has the result.
    lone: Lone | None = None
    origins: Sequence[Origin] = ()
    is_scalar: bool = False
    # What differs is none of the tensors that the site counts, but a number, a text or a container beside them.
    is_beside_tensors: bool = False
    # An op has read the result.
    is_used: bool = True
    # The result is the last output of its process.
    is_last: bool = False
    # A library has asked for the result only to try the model out.
    is_trial: bool = False
    # The other run has the same values in another order, as happens when tasks finish in any order.
    is_reordered: bool = False
    # The results of its process have these roles.
    roles: Collection[str] = ()


def _is_cut_off(result: Unequal) -> bool:
    return result.lone is not None and result.lone.is_after_cut


def _is_skipped(result: Unequal) -> bool:
    """Match work that a warm run skipped or added. Such a run may do less than the first, and may log more."""
    lone = result.lone
    site = result.site
    if lone is None or not result.runs.is_warm:
        return False
    if not lone.has_counterpart:
        return lone.in_first or _may_be_lone(result, lone)
    # An output that matters shows in the results that follow from it.
    is_step_on_the_way = site.op == Role.OUTPUT and not _has_only_outputs(result)
    return is_step_on_the_way or is_read_by_library(site)


def _is_read_ahead(result: Unequal) -> bool:
    return result.lone is not None and result.lone.is_in_loader and not result.lone.has_counterpart


def _is_unsettled(result: Unequal) -> bool:
    """Match a saved tensor that differs between recordings, and might hold the time.

    A saved tensor hardly ever does, so this fate blocks a pass.
    """
    is_saved_tensor = result.site.op == Role.SAVED and result.site.is_main and not result.is_beside_tensors
    return is_saved_tensor and result.runs.cannot_replay and not _is_no_time(result)


def _is_unshown(result: Unequal) -> bool:
    """Match a value that is read or saved, while the printed and written output is not known to differ.

    Such a value counts through that output, where a replayed clock can tell a time from a result.
    """
    return result.site.op in READ_OR_SAVED and result.runs.output_differs is False and not _is_no_time(result)


def _is_of_other_process(result: Unequal) -> bool:
    return result.lone is not None and not result.lone.has_process


def _is_unpaired(result: Unequal) -> bool:
    return result.lone is not None and not result.lone.has_counterpart and _may_be_lone(result, result.lone)


def _is_housekeeping(result: Unequal) -> bool:
    return is_read_by_library(result.site) and is_housekeeping(result.site, result.origins, result.is_scalar)


def _is_unused(result: Unequal) -> bool:
    """Match an output or gradient that a script never used, such as a warm-up's.

    If nothing could have used it, it is what the program is for, and so it counts.
    """
    may_be_warm_up = result.runs.infers_steps and result.site.op in (Role.OUTPUT, Role.GRADIENT)
    if result.is_used or not may_be_warm_up:
        return False
    if result.is_trial:
        return True
    if result.site.op == Role.GRADIENT:
        return Role.PARAMETER in result.roles
    return not result.is_last and not _has_only_outputs(result)


def _is_reordered(result: Unequal) -> bool:
    return result.is_reordered and not result.runs.output_differs


# The first rule that a result meets gives its fate.
RULES: dict[Fate, Callable[[Unequal], bool]] = {
    Fate.CUT_OFF: _is_cut_off,
    Fate.SKIPPED: _is_skipped,
    Fate.READ_AHEAD: _is_read_ahead,
    Fate.UNSETTLED: _is_unsettled,
    Fate.UNSHOWN: _is_unshown,
    Fate.OTHER_PROCESS: _is_of_other_process,
    Fate.UNPAIRED: _is_unpaired,
    Fate.HOUSEKEEPING: _is_housekeeping,
    Fate.UNUSED: _is_unused,
    Fate.REORDERED: _is_reordered,
}


def fate_of(result: Unequal) -> Fate:
    """Return the fate that the rules give a result."""
    for fate, is_met in RULES.items():
        if is_met(result):
            return fate
    return Fate.DIFFERS


def counts_if_unused(site: Site, runs: TwoRuns, roles: Collection[str] = tuple(Role)) -> bool:
    """Return whether a difference here would count even if nothing went on to use it."""
    return not _is_unused(Unequal(site=site, runs=runs, is_used=False, roles=roles))


def is_read_by_library(site: Site) -> bool:
    """Return whether this is a read by a library, by a module's code, or while data is loaded."""
    return site.op == Role.READ and site.incidental


def _is_no_time(result: Unequal) -> bool:
    """Return whether the origins show that the difference is more than a harmless time, with no further run."""
    runs = result.runs
    origins = result.origins
    if any(origin.reaches_weights for origin in origins):
        return True
    if runs.cannot_replay:
        return any(origin.symptom not in _MAY_BE_TIMES for origin in origins)
    return runs.is_unsettled and any(origin.has_unseen_seed for origin in origins)


def _has_only_outputs(result: Unequal) -> bool:
    return set(result.roles) <= {Role.OUTPUT}


def _may_be_lone(result: Unequal, lone: Lone) -> bool:
    """Return whether only one run may have this result, as when a program logs or saves by the clock."""
    site = result.site
    if site.pooled or not lone.has_process:
        return True
    if site.op in (Role.GRADIENT, Role.PARAMETER):
        return False
    is_minor_read_or_save = site.op in READ_OR_SAVED and not site.is_main
    return result.runs.infers_steps or is_minor_read_or_save
