"""How the package's CPU loops are compiled."""

from numba import njit

# For a loop that allocates nothing. Without reference counting and checks for division by zero, it compiles in about
# half the time, and taking a view of an array costs nothing.
loop = njit(nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
