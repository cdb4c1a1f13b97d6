"""Says how large a difference may be and still count as rounding.

A bound is a share of the tensor's largest magnitude, since cancellation leaves small elements with many wrong bits.
"""

EPSILON_32 = 2.0**-23
EPSILON_64 = 2.0**-52
# Half precision and TF32 have so few bits that 1,024 of their epsilons would cover any error.
_EPSILONS_IN_HALF_PRECISION = 8
_EPSILONS = 1024
# Two setups are rerun in float64 to tell rounding from another computation, and whole modules are compared. Their
# rounding may add up to more than 1,024 epsilons. This bound is still 2,000 times below what float32 can show.
_EPSILONS_IN_FLOAT64_ACROSS_SETUPS = 2**18


def rounding_bound(epsilon: float) -> float:
    """Return the largest relative error that counts as rounding between two runs of one setup."""
    if epsilon > EPSILON_32:
        return epsilon * _EPSILONS_IN_HALF_PRECISION
    return epsilon * _EPSILONS


def rounding_bound_across_setups(epsilon: float) -> float:
    """Return the largest relative error that counts as rounding between the two sides of `--vary`."""
    if epsilon <= EPSILON_64:
        return epsilon * _EPSILONS_IN_FLOAT64_ACROSS_SETUPS
    return rounding_bound(epsilon)
