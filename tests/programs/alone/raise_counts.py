"""numba and numexpr refuse a count above the one in their variables."""

import numba
import numexpr

numba.set_num_threads(2)
numexpr.set_num_threads(2)
print(numba.get_num_threads(), numexpr.get_num_threads())
