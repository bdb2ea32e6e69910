"""Keeps a long job within the memory of a small machine."""

import ctypes
import sys


def return_free_memory() -> None:
    """glibc keeps what one step frees in small pieces, and the next step's large ones would come on top."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
