"""Finds all origins by holding them fixed, round after round, until the runs are identical.

A round that differs comes in. Suspects go out, with the round that proves them if there is one. Read `loop.py` first,
and then the list in `strategies/order.py`.

An origin hides those behind it, because their inputs already differ. So the loop asks each *strategy* in turn what to
hold next, plays a round under the first proposal, and starts again from that round. A *direct* origin shows in the
traces by itself, as an op with equal inputs and different outputs does. An *echo* only repeats an earlier difference
that travelled outside torch.

The search keeps these invariants:

1. `Search.last` is the latest round under the holds of all suspects, and every decision is made from it. The runs are
   *explained* only if it was identical and every suspect is held. A round stops early on a difference, never on
   agreement.
2. A direct origin is held as soon as it is seen to matter. Any other difference may be the echo of an earlier one, so
   it is acted on only once it comes first, and only after the causes that leave no event were tried on it.
3. Each proposal adds a suspect or records more, and no origin is acted on twice. So the search ends, at the latest
   after `max_rounds`.
4. Once the runs are identical, a suspect stays only if it is *proven*: it was followed to a result, in the traces or by
   a shadow, or the runs were seen to differ without its hold. Nothing is blamed for having been held when a
   difference went.
5. If the runs never become identical, what was held in vain is dropped, and what is only guessed at has no holds, so
   that it is never reported as confirmed.
6. A round whose runs were ended early is `last` only while it differs. A proof has the whole length.
7. A round may borrow an earlier round's first run (see `first_runs.py`). It may also have holds that no suspect has,
   but counts for the suspects only if those replaced nothing.
"""
