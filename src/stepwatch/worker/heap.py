"""Giving a forked process a heap of its own.

Whether glibc hands memory back after each step hangs on where a few small blocks lie, and can change a step's time by
a tenth. Forks of one interpreter would all have the same luck, and their agreement would pass for precision.
"""

import ctypes
import random

_MOST_BLOCKS = 2000
_SMALLEST, _LARGEST = 4, 16  # Powers of two


def shuffle_heap() -> None:
    libc, chance = ctypes.CDLL(None), random.Random()
    libc.malloc.restype = ctypes.c_void_p
    sizes = (round(2 ** chance.uniform(_SMALLEST, _LARGEST)) for _ in range(chance.randrange(_MOST_BLOCKS)))
    blocks = [libc.malloc(size) for size in sizes]
    for block in chance.sample(blocks, chance.randint(0, len(blocks))):
        libc.free(ctypes.c_void_p(block))
