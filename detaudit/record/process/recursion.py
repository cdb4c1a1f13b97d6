"""Shows the program the recursion limit that it has set, and not the higher one that the recorder needs."""

import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from detaudit.record.headroom import headroom
from detaudit.record.patching import wrap


def hide_headroom(undo: ExitStack) -> None:
    if headroom.limit is not None:
        # This is an audit within an audited program, which has already raised the limit.
        return
    headroom.set_limit(sys.getrecursionlimit())
    undo.callback(headroom.give_back)
    # These must be real functions and not `StandIn`s, since Dynamo demands that of the first as it is imported.
    wrap(undo, sys, "getrecursionlimit", _get_limit)
    wrap(undo, sys, "setrecursionlimit", _set_limit)


def _get_limit(original: Callable[[], int], /) -> int:
    if headroom.limit is None:
        return original()
    return headroom.limit


def _set_limit(original: Callable[[Any], None], limit: Any, /) -> None:
    # An invalid limit goes to the original, which raises the usual error.
    is_valid = hasattr(limit, "__index__") and 0 < operator.index(limit) < 2**31
    if is_valid and headroom.limit is not None:
        headroom.set_limit(operator.index(limit))
    else:
        original(limit)
