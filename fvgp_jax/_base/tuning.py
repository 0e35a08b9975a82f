"""Sizes and thresholds that change speed and memory only, each with its reason.

A constant that belongs to a method, and so changes its results, stands beside that method.
"""

# Numbers that are worked on at once, on a CPU: 512 kB, which stay in a core's own cache.
CACHED_ENTRIES = 2**16

# An eager L-BFGS pads its vectors to this many entries, so that smaller models share compiled code.
# At 32, compiling takes half as long again.
LBFGS_WIDTH = 16

# From this many points, HGDL's walkers run in threads. Below, a step is mostly Python.
THREADED_FROM = 300

# Steps of NUTS per compiled call: enough to hide its cost, and few enough for Ctrl-C to work.
NUTS_BURST = 10

# From this many points, NUTS runs on unpadded data: its many steps then outweigh a compilation.
UNPADDED_FROM = 161

# On a CPU, searches of up to this many points step side by side, which at 12 points is three times
# as fast. Larger ones run as fast one after another, and that compiles in two thirds of the time.
VECTORISED_UP_TO = 40
