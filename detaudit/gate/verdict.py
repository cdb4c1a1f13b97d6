"""Decides what the results of a round amount to."""

from detaudit.diagnose.rounds import Round

# The sum of many tolerated differences is no difference of its own.
_NOT_JUDGED = ("loss",)


def beyond_tolerance(round: Round) -> set[tuple[str, str]]:
    """The results, by role and name, with a difference that was not measured to be within the tolerance."""
    beyond = set()
    for comparison in round.comparisons:
        differences = comparison.differences
        within = {
            (id(site), fields["step"], fields["slot"], fields["fingerprint"])
            for fields, site, _ in comparison.notes("size", (1,))
            if fields["within"]
        }
        beyond |= {key for key, instance in differences.instances if instance not in within}
        beyond |= differences.unmeasurable
    return {key for key in beyond if key[0] not in _NOT_JUDGED}


def is_tolerated(round: Round) -> bool:
    return not round.differs or (round.plan.tolerance is not None and not beyond_tolerance(round))


def why_no_pass(round: Round) -> str | None:
    """Runs that agree prove nothing if they computed nothing."""
    if not all(comparison.compared for comparison in round.comparisons):
        if not round.plan.script:
            return "nothing was recorded: the model returned no tensors or numbers that could be compared"
        if not any(trace.sites for trace in round.comparisons[0].traces[0]):
            return "nothing was recorded: the program ran no torch code, or its Python was started with -I, -E or -S"
        return "nothing was compared: the program called no model, and read or saved no tensor"
    roles = round.comparisons[0].roles
    ends = [note.fields for note in round.notes("end")]
    nan = {role for end in ends for role in end.get("nan", ())}
    if round.plan.script:
        # A loss scaler skips steps whose gradients overflow, and a metric may be NaN by design.
        nan -= {"gradient"} if "parameter" in roles else set()
        nan -= {"read", "saved"} if roles - {"read", "saved"} else set()
    if nan:
        return f"the runs agree, but results are NaN ({', '.join(sorted(nan))}), and NaN hides differences"
    summed_up = any("nonzero" in end for end in ends)
    if summed_up and "gradient" in roles and not any("gradient" in end.get("nonzero", ()) for end in ends):
        return "the runs agree, but every gradient is zero, so backward was not put to the test"
    return None
