"""Sizes and thresholds that change speed and memory only, each with its reason.

A constant that belongs to a method, and so changes its results, stands beside that method.
"""

# Numbers that are worked on at once, on a CPU: 512 kB, which stay in a core's own cache.
CACHED_ENTRIES = 2**16
