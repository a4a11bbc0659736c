"""Named tuples of arrays that compiled code passes as one pointer.

Numba passes a tuple of arrays as all the words of all its arrays. For the kernel's hundred arrays that makes calls
slow and compiling ten times slower. So `pack` lists each array's address and shape in a block of words, and a
`Struct` is a pointer into that block, whose attributes compiled code reads as it would the tuple's. The types come
from the tuple's annotations.
"""

# mypy: ignore-errors
import functools
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import jaxtyping
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array

_WORD = ir.IntType(64)
_DTYPES = {
    jaxtyping.Float: np.float32,
    jaxtyping.Int: np.int64,
    jaxtyping.UInt8: np.uint8,
    jaxtyping.UInt32: np.uint32,
}


class Struct(types.Type):
    def __init__(self, layout: type) -> None:
        self.layout = layout
        super().__init__(f"Struct({layout.__name__})")


class _Field(NamedTuple):
    kind: types.Type
    start: int
    stop: int


@functools.cache
def _fields(layout: type) -> dict[str, _Field]:
    fields, start = {}, 0
    for name, annotation in typing.get_type_hints(layout).items():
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


def unpacker(layout: type) -> Any:
    """A function for compiled code, which turns the result of `pack` back into a `layout`."""

    @intrinsic
    def unpack(_, words):
        return Struct(layout)(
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
        field = _fields(struct.layout).get(name)
        return field and field.kind


@lower_getattr_generic(Struct)
def _read_field(context: Any, builder: ir.IRBuilder, struct: Struct, pointer: ir.Value, name: str) -> ir.Value:
    kind, start, stop = _fields(struct.layout)[name]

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
