"""Sizes and thresholds that change speed and memory only, each with its reason.

A constant that belongs to a method, and so changes its results, stands beside that method.
"""

# Numbers that are worked on at once, on a CPU: 512 kB, which stay in a core's own cache.
CACHED_ENTRIES = 2**16

# Columns of the inputs that XLA fuses into one pass over the distances; more only slow compilation.
UNROLLED_COLUMNS = 32

# Rows of observations that the mixture's E-step takes whole, and the size of its blocks beyond
# that. The blocks bound its memory, but the loop over them takes longer to compile.
E_STEP_ROWS, E_STEP_BLOCK = 4096, 1024

# Observations in one row of `Cells`: enough to vectorise, while a station wastes less than a row.
CELL_WIDTH = 16

# Numbers that a method of `Mixture` works on at once, which holds its temporaries near 16 MB.
MIXTURE_ENTRIES = 2**21
