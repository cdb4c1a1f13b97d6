"""What tests know of the simulated CUDA runtime in `tests/cudasim`."""

import ctypes

# Only that runtime has this function.
SIMULATED = hasattr(ctypes.CDLL(None), "cudasim_blas")
