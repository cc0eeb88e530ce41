"""Tuning the process's memory allocator for training on a CPU."""

import ctypes
import platform
from contextlib import suppress
from functools import cache

import numpy as np


@cache
def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        # NumPy asks for huge pages under a large array, and the heap keeps that advice once the
        # array is freed. These are never touched, so they take no memory.
        with suppress(MemoryError):
            _ = [np.empty(2**25 - 2**20, np.uint8) for _ in range(16)]
