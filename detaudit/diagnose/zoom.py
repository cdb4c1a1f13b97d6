"""Chooses the steps whose ops are recorded. The functions here derive one plan from another."""

from dataclasses import replace

from detaudit.compare.round import Round
from detaudit.findings.varied import owes_outcome
from detaudit.trace.plan import Depth, Plan, Zoom

# This many further steps are recorded, in case the difference comes a little later next time.
STEPS_AFTER = 2
MAX_DOUBTED_STEPS = 64


def with_depth(plan: Plan, depth: str) -> Plan:
    """Return the plan of the first round, for the user's choice of depth. `auto` keeps the workload's own."""
    if depth == "auto":
        return replace(plan, zoom=Zoom()) if plan.infers_steps else plan
    if depth == "steps":
        return replace(plan, depth=Depth.STEPS, zoom=Zoom(first=False), provoke=True)
    return replace(plan, depth=Depth(depth), provoke=depth == "ops" or plan.owns_process)


def with_ops(plan: Plan) -> Plan:
    """Return a plan that records ops in the steps that this one records in depth."""
    return replace(plan, depth=Depth.OPS, provoke=True)


def all_ops(plan: Plan) -> Plan:
    return replace(with_ops(plan), zoom=None)


def without_ops(plan: Plan) -> Plan:
    """Return a plan that watches no op, not even to provoke it."""
    return replace(plan, depth=Depth.STEPS, zoom=Zoom(first=False), provoke=False)


def around(plan: Plan, *steps: int) -> Plan:
    """Return a plan that also records ops around these steps, or in all steps if it already did there."""
    zoom = Zoom() if plan.records_layers else plan.zoom
    if zoom is None:
        return all_ops(plan)
    if plan.records_ops and all(map(zoom.has, steps)):
        return all_ops(plan)
    recorded = set(zoom.steps)
    for step in steps:
        recorded.update(range(max(0, step - 1), end_after(step)))
    return replace(with_ops(plan), zoom=replace(zoom, steps=frozenset(recorded)))


def end_after(step: int) -> int:
    """Return after how many steps a run may end, if only a difference at this step is of interest."""
    return step + STEPS_AFTER + 1


def settling(round: Round) -> Plan:
    """Return the plan that shows whether the doubtful differences of a round count."""
    plan = round.plan
    has_tried_some_steps = plan.zoom is None or bool(plan.zoom.steps)
    # A run that resumed counts its steps from another start.
    if has_tried_some_steps or any(comparison.resumed for comparison in round.comparisons):
        return all_ops(plan)
    steps = set(round.new_steps)
    # Once two runs have recorded a step at different depths, all later steps may differ.
    if not any(comparison.depths_differ for comparison in round.comparisons):
        for comparison in round.comparisons:
            steps |= comparison.doubted_steps
    if not steps or len(steps) > MAX_DOUBTED_STEPS:
        return all_ops(plan)
    return around(plan, *steps)


def for_holds(plan: Plan) -> Plan:
    """Return the plan, with ops recorded wherever its holds may need them."""
    is_covered = plan.zoom is None or plan.zoom.since is not None
    if not is_covered and any(hold.needs_ops for hold in plan.holds):
        return replace(plan, zoom=None)
    return plan


def for_run(plan: Plan, round: Round, *, is_last: bool) -> Plan:
    """Return the plan of a later run. The last run provokes faults in the steps where the first met new code."""
    if plan.zoom is None:
        return plan
    last_step = max((end.steps for end in round.first_ends), default=0)
    # A script's last step is what it does after its loop, and so updates nothing.
    if plan.infers_steps:
        last_step -= 1
    provokes = is_last or owes_outcome(round)
    provoked: frozenset[int] = frozenset()
    if provokes and plan.provoke and not round.differs:
        provoked = round.new_steps
    return replace(plan, zoom=replace(plan.zoom, provoked=provoked, last=last_step))
