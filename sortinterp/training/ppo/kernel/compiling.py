"""How the kernel is compiled and cached."""

import hashlib
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from tqdm import tqdm

from sortinterp.progress import is_watched

Function = TypeVar("Function", bound=Callable[..., Any])

# The kernel allocates nothing, so it runs without reference counts, which would cost more than its small products.
# There is no fastmath either: every sum keeps its written order on any processor.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}
_INNER = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return numba.njit(**_INNER)(function)


def inlined(function: Function) -> Function:
    """Like `compiled`, for a small function whose values should stay in its caller's registers."""
    return numba.njit(forceinline=True, **_INNER)(function)


def expanded(function: Function) -> Function:
    """Paste a function into its callers before they are compiled.

    Numba optimises a function's callees anew with each caller, so a layer that only dispatches is best left out.
    """
    return numba.njit(inline="always", **_INNER)(function)


class _Announcer(event.Listener):
    """Explains the wait when `function` is really compiled, and not just read from the cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func is self._function and is_watched():
            tqdm.write("Compiling the training kernel. This takes about half a minute, and only once.", sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


def entry_point(function: Function) -> Function:
    """Compile a function that Python calls, and cache it on disk. Its last argument must be `SOURCE_STAMP`."""
    event.register("numba:compile", _Announcer(function))
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        warnings.warn(
            "neither the install nor the home folder is writable, so the kernel is compiled anew in each process. "
            f"To keep it, set NUMBA_CACHE_DIR to a folder of yours, for example one in {tempfile.gettempdir()}.",
            stacklevel=2,
        )
        return numba.njit(**_OPTIONS)(function)


def _source_stamp() -> np.ndarray:
    folder = Path(__file__).parent
    constants = [folder.parent / name for name in ("engines.py", "settings.py", "streams.py")]
    sources = [*sorted(folder.glob("*.py")), *constants, folder.parents[2] / "tasks" / "swap.py"]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources if source.exists())).hexdigest()
    return np.zeros(1, [(f"source_{digest[:16]}", np.uint8)])


# Numba's cache notices a change only in the entry point's own file. This array's type names a hash of all the files
# that the kernel is made from, so a change in any of them makes a new signature.
SOURCE_STAMP = _source_stamp()
