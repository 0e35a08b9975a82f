"""Sizes and thresholds that change speed and memory only, each with its reason.

A constant that belongs to a method, and so changes its results, stands beside that method.
"""

import math

# Numbers that are worked on at once, on a CPU: 512 kB, which stay in a core's own cache.
CACHED_ENTRIES = 2**16

# Up to so many points, one compiled call is several times as fast as tiles, and all such data is
# padded to one size. A search of thousands of steps can afford to compile for two sizes more.
COMPILED_UP_TO, LONG_SEARCH_COMPILED_UP_TO = 32, 136

# The side of a tile of the kernel's matrix, for data of up to so many points. A call costs as much
# as 8,000 entries, so small tiles waste time, and large ones waste entries beyond the data's edge.
SQUARE_TILES = ((768, 128), (math.inf, 336))

# The tile (new points, data points) for up to so many new points. All serve data of any size.
FEW_POINTS = 16
CROSS_TILES = (
    (1, (1, 512)),
    (FEW_POINTS, (16, 512)),
    (64, (32, 512)),
    (512, (128, 256)),
    (math.inf, (1024, 32)),
)

# The same for a tile that also gives slopes in the parameters. Conditioning compiles the last.
SLOPE_TILES = ((1, (1, 512)), (FEW_POINTS, (16, 512)), (math.inf, (128, 256)))

# XLA hands a program to another thread unless it seems small, and waking that takes longer than a
# prediction at one point. It counts a loop's body once, so that loops over this much of the data.
INLINE_POINTS, INLINE_NUMBERS = 16, 128

# The rows that a mean, a noise or features take at once, for up to so many points.
ROW_BLOCKS = ((1, 1), (1024, 256), (math.inf, 4096))

# For a compiled prediction: the numbers in a block, and its fewest and most points. A CPU wants
# 4 MB, but enough for fast BLAS. An accelerator wants enough to hide each transfer.
BLOCKS_ON_CPU, BLOCKS_ELSEWHERE = (2**19, 256, 4096), (2**24, 1024, 16384)

# New points that an eager prediction takes at once: BLAS is no faster with more.
PREDICTION_BLOCK = 1024

# Multiplications in a call of BLAS or LAPACK, below which a second thread costs more than it gains.
THREADED_FROM = 5e7

# Up to this size a triangle is inverted by LAPACK. Above, halving it leaves the work to matrix
# products, which OpenBLAS runs two to three times as fast.
INVERTED_WHOLE = 96

# Up to this size a solve with many rows takes twice as long as a product with the inverse.
SLOW_SOLVES_UP_TO = 2000

# Points up to which a matrix is padded for compiled code. Copying a larger one costs more than
# compiling for it.
PADDED_UP_TO = 4000

# Slopes have a closed form for up to so many values and slopes, whose few copies take 200 MB. It
# computes the missing slopes too, so it serves if that gives at most so many times the rows.
RADIAL_UP_TO, RADIAL_SPARE = 2500, 2

# The side of the squares whose diagonals give a host kernel's variances: fewer calls, more waste.
DIAGONAL_BLOCK = 64

# On a CPU, XLA copies a factor for each solve. From this size on, compiled code multiplies instead.
PRODUCTS_FROM = 900

# The strips of a compiled likelihood, for up to so many points: more save arithmetic, but take
# longer to compile. On a GPU each takes two seconds, and they save nothing on a small matrix.
STRIPS_ON_CPU = ((87, 1), (159, 2), (899, 3), (math.inf, 4))
STRIPS_ELSEWHERE = ((5000, 1), (math.inf, 4))

# Neighbours that one search of a tree returns (64 MB), and the points from which it uses threads.
SEARCHED_AT_ONCE, SEARCH_THREADED_FROM = 2**22, 500

# The most effects of groups that Vecchia keeps exact: their algebra then takes a second a step.
MOST_EFFECTS = 2056

# Points whose neighbours one thread chooses in one call: about a twentieth of a second.
CHOSEN_AT_ONCE = 4096

# Threads that share one gradient of a solver with a plan. Each repeats the work on the rows.
MOST_SHARES = 8

# Above so many points, a model that names no solver gets the state-space one where that is exact.
# Its steps are the faster far below that, but only here does one fit repay its compilation.
STATE_SPACE_ABOVE = 1500

# On a CPU, XLA turns a whole loop into machine code unless two of its arrays have over 256 kB.
WHOLE_LOOP_ENTRIES = 30_000

# The state-space likelihood runs in lanes for states of up to so many numbers. Where its loop is
# compiled whole, a series of up to so many points is one lane, which halves the time to compile.
LANES_UP_TO_STATE, ONE_LANE_UP_TO = 16, 5000

# A lane has so many steps per √N. On a CPU, lanes run in groups that stay in the cache, of about so
# many steps and lanes at most. Dispatching an operation is worth it only for a wider group.
LANE_STEPS_PER_ROOT = 1.5
LANE_GROUP, LANE_GROUP_WITH_CYCLES = (256, 128), (48, 32)

# The points in a block of the state-space factor, for states of up to so many numbers. Its memory
# is least if the two are about equal, and smaller blocks are mostly overhead.
STATE_BLOCKS = ((8, 16), (32, 32), (128, 64), (256, 128), (math.inf, 256))

# Entries of its matrices that the state-space factor works on at once, for predictions: 4 MB.
STATE_ENTRIES = 2**19

# Axes times columns that Vecchia's metric tries at once. All would take 257 F² numbers.
METRIC_ENTRIES = 2**10

# The rows that `Inducing` takes at once, with all its points in one tile: smaller tiles cost three
# times as much per entry. The points are padded to a multiple of the step, to share compiled code.
INDUCING_ROWS, INDUCING_STEP = 512, 40

# Up to so many entries of K_fu (270 MB), its first pass keeps them for the second: a third faster.
INDUCING_KEPT = 2**24

# The same for the many passes of a likelihood's iteration (1 GB), which then take a third as long.
SMOOTHER_KEPT = 2**27

# With a likelihood, an exact fit of so many rows first searches with so many inducing points. That
# halves its exact evaluations, which for fewer rows would not repay compiling the other solver.
COARSE_FROM, COARSE_POINTS = 1200, 280

# Matrix entries in one device's chunk of `fit_many`: about a second, so that progress shows and
# Ctrl-C works. Above so many members there are two chunks at least, for a second core.
CHUNK_ENTRIES, ONE_CHUNK_UP_TO = 2**21, 64

# Stations beyond which a mixture's fields are smoothed one at a time, to bound the memory.
FIELDS_TOGETHER_UP_TO = 1000

# Stations up to which that smoothing is compiled, with padding in steps of so many. A fit makes a
# thousand calls, which repay a compilation for nearly their own size.
FIELDS_COMPILED_UP_TO, FIELDS_PADDING = 400, 16

# Columns of the inputs that XLA fuses into one pass over the distances; more only slow compilation.
UNROLLED_COLUMNS = 32

# Rows of observations that the mixture's E-step takes whole, and the size of its blocks beyond
# that. The blocks bound its memory, but the loop over them takes longer to compile.
E_STEP_ROWS, E_STEP_BLOCK = 4096, 1024

# Observations in one row of `Cells`: enough to vectorise, while a station wastes less than a row.
CELL_WIDTH = 16

# A mixture for many stations: the rows of a minibatch; and for up to so many rows, the steps of a
# round and the inducing points. More of either gain only where many rows pin the fields down.
MINIBATCH = 384
ROUND_STEPS = ((10_000, 25), (30_000, 40), (math.inf, 100))
INDUCING_POINTS = ((30_000, 96), (math.inf, 128))
SHARED_BLOCK = 1024  # points whose features NumPy keeps in the cache
EXACT_LOCATION_UP_TO = 2000  # stations, where the exact solver takes as long as Vecchia compiles

# Numbers that a method of `Mixture` works on at once, which holds its temporaries near 16 MB.
MIXTURE_ENTRIES = 2**21

# An eager L-BFGS pads its vectors to this many entries, so that smaller models share compiled code.
# At 32, compiling takes half as long again.
LBFGS_WIDTH = 16

# From this many points, HGDL's walkers run in threads. Below, a step is mostly Python.
WALKERS_THREADED_FROM = 300

# Up to this many points, chains run in threads. Beyond, one gradient has work for several cores.
CHAINS_THREADED_UP_TO = 2000

# From this many points, NUTS runs on unpadded data: its many steps then outweigh a compilation.
UNPADDED_FROM = 161

# On a CPU, searches of up to this many points step side by side, which at 12 points is three times
# as fast. Larger ones run as fast one after another, and that compiles in two thirds of the time.
VECTORISED_UP_TO = 40


def for_size[T](table: tuple[tuple[float, T], ...], size: int) -> T:
    """The entry of a table above that serves this size."""
    for most, entry in table:
        if size <= most:
            return entry
    raise ValueError(size)
