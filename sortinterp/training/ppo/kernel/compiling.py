"""How the kernel meets Numba: its decorators, its cache on disk, and named tuples passed as one pointer.

Numba passes a tuple of arrays as all the words of all its arrays. For the kernel's hundred arrays that makes calls
slow and compiling ten times slower. So `pack` lists each array's address and shape in a block of words, and a
`Struct` is a pointer into that block, whose attributes compiled code reads as it would the tuple's. The types come
from the tuple's annotations.
"""

# mypy: ignore-errors
import functools
import hashlib
import sys
import tempfile
import typing
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jaxtyping
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, event
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array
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


class _CompileNotice(event.Listener):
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
    event.register("numba:compile", _CompileNotice(function))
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


_WORD = ir.IntType(64)
_DTYPES = {
    jaxtyping.Float: np.float32,
    jaxtyping.Int: np.int64,
    jaxtyping.UInt8: np.uint8,
    jaxtyping.UInt32: np.uint32,
}


class Struct(types.Type):
    def __init__(self, tuple_class: type) -> None:
        self.tuple_class = tuple_class
        super().__init__(f"Struct({tuple_class.__name__})")


class _Field(NamedTuple):
    kind: types.Type
    start: int
    stop: int


@functools.cache
def _fields(tuple_class: type) -> dict[str, _Field]:
    fields, start = {}, 0
    for name, annotation in typing.get_type_hints(tuple_class).items():
        if hasattr(annotation, "_fields"):
            kind, size = Struct(annotation), max(field.stop for field in _fields(annotation).values())
        elif hasattr(annotation, "dims"):
            kind = types.Array(numba.from_dtype(_DTYPES[annotation.dtype]), len(annotation.dims), "C")
            size = 1 + kind.ndim
        else:
            kind, size = numba.from_dtype(np.dtype(annotation)), 1
        fields[name] = _Field(kind, start, start := start + size)
    return fields


def _words(struct: tuple) -> Iterator[int]:
    for value, (name, field) in zip(struct, _fields(type(struct)).items(), strict=True):
        if isinstance(field.kind, Struct):
            yield from _words(value)
        elif isinstance(field.kind, types.Array):
            if (value.dtype.name, value.ndim, value.flags.c_contiguous) != (
                field.kind.dtype.name,
                field.kind.ndim,
                True,
            ):
                raise TypeError(f"{type(struct).__name__}.{name} must be {field.kind}.")
            yield from (value.ctypes.data, *value.shape)
        else:
            yield int(np.frombuffer(np.array(value, field.kind.name).tobytes().ljust(8, b"\0"), np.uint64)[0])


def pack(struct: tuple) -> jaxtyping.UInt64[np.ndarray, " word"]:
    """The words that describe `struct`. They point into its arrays, so it must outlive them."""
    return np.array(list(_words(struct)), np.uint64)


def unpacker(tuple_class: type) -> Any:
    """A function for compiled code, which turns the result of `pack` back into a `tuple_class`."""

    @intrinsic
    def unpack(_, words):
        return Struct(tuple_class)(
            words
        ), lambda context, builder, _, values: context.make_array(words)(context, builder, values[0]).data

    return unpack


@register_model(Struct)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Struct) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = Struct

    def generic_resolve(self, struct: Struct, name: str) -> types.Type | None:
        field = _fields(struct.tuple_class).get(name)
        return field and field.kind


@lower_getattr_generic(Struct)
def _read_field(context: Any, builder: ir.IRBuilder, struct: Struct, pointer: ir.Value, name: str) -> ir.Value:
    kind, start, stop = _fields(struct.tuple_class)[name]

    def read(word: int, as_type: ir.Type) -> ir.Value:
        value = builder.load(builder.bitcast(cgutils.gep_inbounds(builder, pointer, word), as_type.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it may leave a loop
        return value

    if isinstance(kind, Struct):
        return cgutils.gep_inbounds(builder, pointer, start)
    if not isinstance(kind, types.Array):
        return read(start, context.get_value_type(kind))
    array, itemsize = context.make_array(kind)(context, builder), _WORD(kind.dtype.bitwidth // 8)
    shape, strides = [read(word, _WORD) for word in range(start + 1, stop)], [itemsize]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    populate_array(array, read(start, array.data.type), shape, strides, itemsize, meminfo=None)
    return array._getvalue()
