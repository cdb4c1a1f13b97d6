"""The list of strategies. In each turn of the search, the first one that has a proposal wins."""

from detaudit.diagnose.search.strategies import eventless, guided, in_traces, more_detail, sources
from detaudit.diagnose.search.strategy import Strategy

STRATEGIES: tuple[Strategy, ...] = (
    # Nothing can be blamed in runs that cannot be compared fairly, or whose ops were not recorded.
    more_detail.leave_out_resumed_runs,
    in_traces.hold_recent_draws,
    more_detail.record_ops,
    # These origins cannot be the echo of another. Until a missing wait is added, the ops around it seem to be at fault.
    in_traces.hold_missing_waits,
    guided.hold_all_at_once,
    # The rest explain the effect, which is the first other difference that reaches a result.
    in_traces.hold_leftover_files,
    more_detail.look_inside_graphs,
    eventless.hold_order_of_sets,
    eventless.try_eventless_causes,
    sources.hold_at_sources,
    sources.follow_varying_seed,
    in_traces.hold_likeliest_cause,
)
