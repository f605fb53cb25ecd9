"""C structs, declared once in Python. The host fills them, and CUDA and Triton get their layouts here."""

import ctypes
import inspect
from collections.abc import Callable, Iterator, Mapping
from struct import Struct as Packer
from typing import TYPE_CHECKING, Annotated, Any, get_args

I32 = Annotated[int, ctypes.c_int32, "int"]
U32 = Annotated[int, ctypes.c_uint32, "u32"]
I64 = Annotated[int, ctypes.c_int64, "i64"]
F32 = Annotated[float, ctypes.c_float, "float"]
# Addresses on the device. Triton sees them as integers.
Bytes = Annotated[int, ctypes.c_int64, "char*"]
Floats = Annotated[int, ctypes.c_int64, "float*"]
Words = Annotated[int, ctypes.c_int64, "int*"]

if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureType
else:
    _StructureType = type(ctypes.Structure)


def fields(struct: type) -> dict[str, Any]:
    return inspect.get_annotations(struct)


class _FromAnnotations(_StructureType):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        return super().__new__(cls, name, bases, body | {"__slots__": ()})  # a misspelt field is an error

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        if kinds := fields(cls):
            cls._fields_ = [(name, _c_type(kind)) for name, kind in kinds.items()]


class Struct(ctypes.Structure, metaclass=_FromAnnotations):
    """Each field is annotated with one of the types above, or another Struct. Those not given are zero."""

    __triton_builtin__ = True  # lets a Triton function's annotations name one


def array(kind: Any, length: int) -> Any:
    """For a struct that CUDA reads, or Triton by its words."""
    _, c_type, name = get_args(kind)
    return Annotated[Any, c_type * length, f"Array<{name}, {length}>"]


def make_struct(name: str, kinds: Mapping[str, Any]) -> Any:
    return _FromAnnotations(name, (Struct,), {"__annotations__": dict(kinds)})


def scalar_offsets(struct: Any, start: int = 0) -> Iterator[int]:
    """The byte at which each scalar lies, in order, those of nested structs too."""
    for name, kind in struct._fields_:
        at = start + getattr(struct, name).offset
        yield from scalar_offsets(kind, at) if issubclass(kind, Struct) else [at]


def setter(struct: Any, first: str, last: str) -> Callable[..., None]:
    """`set(instance, offset, *scalars)` for the fields from `first` to `last`: quicker than assigning."""
    names = list(fields(struct))
    span = make_struct(
        "Span", {name: fields(struct)[name] for name in names[names.index(first) : names.index(last) + 1]}
    )
    return Packer("".join(_codes(span))).pack_into


def _codes(struct: Any) -> Iterator[str]:
    for _, kind in struct._fields_:
        yield from _codes(kind) if issubclass(kind, Struct) else [kind._type_]


def cuda_source(*structs: type, alignment: int = 0) -> str:
    """Their definitions, after those of the structs that they hold. The compiler checks every offset."""
    lines = []
    for struct in dict.fromkeys(inner for outer in structs for inner in _with_nested(outer)):
        name, kinds = struct.__name__, fields(struct)
        aligned = f"alignas({alignment}) " if alignment and struct in structs else ""
        lines.append(f"struct {aligned}{name} {{")
        lines += [f"  {(get_args(kind) or [kind.__name__])[-1]} {field};" for field, kind in kinds.items()]
        lines.append("};")
        offsets = {field: getattr(struct, field).offset for field in kinds}
        lines += [f"static_assert(__INTADDR__(&(({name}*)0)->{f}) == {at});" for f, at in offsets.items()]
    return "\n".join(lines)


def _c_type(kind: Any) -> Any:
    return get_args(kind)[1] if get_args(kind) else kind


def _with_nested(struct: type) -> Iterator[type]:
    for kind in fields(struct).values():
        if not get_args(kind):
            yield from _with_nested(kind)
    yield struct
