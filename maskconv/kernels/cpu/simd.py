"""Pointers and explicit vectors for Numba. LLVM maps them to AVX-512, AVX2 or NEON registers.

Numba has no bfloat16, so int16 stands for it in memory. Loads widen it to float32, and stores round to it.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from maskconv.kernels.cpu.machine import LANES

_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


class Vector(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(name=f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width))


def _operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, result type, *arguments)` callable from Numba. `result` maps types to the result's."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typed(_: Any, arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                returned = context.get_value_type(signature.return_type)
                value = emit(builder, returned, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if value is None else value

            return result(*arguments)(types.StarArgTuple.from_types(arguments)), generate

        def variadic(context: Any, *arguments: Any) -> Any:
            return typed(context, arguments)

        variadic.__name__, variadic.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(prefer_literal=True)(variadic)

    return decorate


def _shuffle(builder: Any, first: Any, second: Any, picks: Any) -> Any:
    picks = list(picks)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(picks)), picks))


def _vector_pointer(builder: Any, start: Any, width: int) -> Any:
    return builder.bitcast(start, ir.VectorType(start.type.pointee, width).as_pointer())


def _constant(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def _load(builder: Any, start: Any, width: int) -> Any:
    if start.type.pointee != _INT16:
        return builder.load(_vector_pointer(builder, start, width), align=4)
    bits = builder.zext(builder.load(_vector_pointer(builder, start, width), align=2), ir.VectorType(_INT32, width))
    return builder.bitcast(builder.shl(bits, _constant(bits, 16)), ir.VectorType(ir.FloatType(), width))


def _to_bfloat16(builder: Any, value: Any) -> Any:
    """To the nearest, and at a tie to the even one."""
    bits = builder.bitcast(value, ir.VectorType(_INT32, value.type.count))
    is_odd = builder.and_(builder.lshr(bits, _constant(bits, 16)), _constant(bits, 1))
    rounded = builder.lshr(builder.add(builder.add(bits, _constant(bits, 0x7FFF)), is_odd), _constant(bits, 16))
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), _constant(bits, 0x7FC0), rounded)
    return builder.trunc(rounded, ir.VectorType(_INT16, value.type.count))


def _store(builder: Any, start: Any, value: Any, streamed: bool = False) -> None:
    value, size = (_to_bfloat16(builder, value), 2) if start.type.pointee == _INT16 else (value, 4)
    instruction = builder.store(value, _vector_pointer(builder, start, value.type.count), align=size)
    if streamed and value.type.count >= LANES:
        instruction.align = size * LANES
        instruction.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))


def _registers(builder: Any, value: Any) -> list[Any]:
    return [_shuffle(builder, value, value, range(at, at + LANES)) for at in range(0, value.type.count, LANES)]


def _exchange(builder: Any, first: Any, second: Any, step: int) -> tuple[Any, Any]:
    """One stage of a transposition. Every pattern is a single instruction, on x86 and on Arm."""
    if step < 4:  # within each group of four lanes
        low = [0, LANES, 1, LANES + 1] if step == 1 else [0, 1, LANES, LANES + 1]
        picks, distance = [group + lane for group in range(0, LANES, 4) for lane in low], 2
    else:  # whole groups: the even ones, then the odd ones
        picks, distance = [group + lane for group in range(0, 2 * LANES, 8) for lane in range(4)], 4
    return _shuffle(builder, first, second, picks), _shuffle(builder, first, second, (at + distance for at in picks))


def _transpose(builder: Any, rows: list[Any]) -> list[Any]:
    rows = list(rows)
    for step in (1 << power for power in range(LANES.bit_length() - 1)):
        for index in range(LANES):
            if not index & step:
                rows[index], rows[index + step] = _exchange(builder, rows[index], rows[index + step], step)
    # The first two stages leave the middle rows of each four swapped.
    return [rows[group + index] for group in range(0, LANES, 4) for index in (0, 2, 1, 3)]


@_operation(lambda address, like: types.CPointer(getattr(like, "instance_type", like)))
def pointer(builder: Any, result: Any, address: Any, like: Any) -> Any:
    """An integer or a pointer as a pointer to the type `like`, or to the type of the value `like`."""
    return builder.inttoptr(address, result) if address.type == _INT64 else builder.bitcast(address, result)


@_operation(lambda record: record)
def local(builder: Any, result: Any, record: Any) -> Any:
    """A copy that no pointer can reach, so that its fields need not be read again after every store."""
    copy = cgutils.alloca_once(builder, result.pointee)
    cgutils.raw_memcpy(builder, copy, record, _INT64(result.pointee.count), 1)
    return copy


@_operation(lambda start, offset: start)
def advance(builder: Any, result: Any, start: Any, offset: Any) -> Any:
    return builder.gep(start, [offset if offset.type.width == 64 else builder.zext(offset, _INT64)])


@_operation(lambda counter: counter.dtype)
def take_number(builder: Any, result: Any, counter: Any) -> Any:
    """Atomically increment the counter, and return what it held."""
    return builder.atomic_rmw("add", counter, result(1), "monotonic")


@_operation(lambda: types.none)
def fence(builder: Any, result: Any) -> None:
    """Make streamed stores visible to other threads."""
    builder.fence("seq_cst")


@_operation(lambda start: types.none)
def prefetch(builder: Any, result: Any, start: Any) -> None:
    """Start bringing a line into the second-level cache. Any address will do."""
    byte = ir.IntType(8).as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [byte, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(start, byte), _INT32(0), _INT32(2), _INT32(1)])


def _width(width: Any) -> int:
    """A width is given as a constant, or as a vector that has it."""
    return width.width if isinstance(width, Vector) else width.literal_value


@_operation(lambda start, width: Vector(types.float32 if start.dtype == types.int16 else start.dtype, _width(width)))
def load(builder: Any, result: Any, start: Any, width: Any) -> Any:
    return _load(builder, start, result.count)


@_operation(lambda start, value: types.none)
def store(builder: Any, result: Any, start: Any, value: Any) -> None:
    _store(builder, start, value)


@_operation(lambda start, value: types.none)
def stream(builder: Any, result: Any, start: Any, value: Any) -> None:
    """Store past the caches, which saves reading the old contents. `start` must be aligned to a register."""
    _store(builder, start, value, streamed=True)


@_operation(lambda value, width: Vector(value, _width(width)))
def splat(builder: Any, result: Any, value: Any, width: Any) -> Any:
    return _splat(builder, result, value)


def _splat(builder: Any, result: Any, value: Any) -> Any:
    single = builder.insert_element(ir.Constant(result, None), value, _INT32(0))
    return _shuffle(builder, single, single, [0] * result.count)


def _define_operator(function: Any, instruction: str) -> None:
    """For two vectors, or for a vector and then a Python float."""

    @_operation(lambda left, right: left)
    def arithmetic(builder: Any, result: Any, left: Any, right: Any) -> Any:
        if right.type != result:
            right = _splat(builder, result, builder.fptrunc(right, result.element))
        # Products may fuse with sums, but nothing is reordered, and inf and NaN keep their meaning.
        return getattr(builder, instruction)(left, right, flags=["contract"])

    @overload(function, strict=False)
    def on_vectors(left: Any, right: Any) -> Any:
        return (lambda left, right: arithmetic(left, right)) if isinstance(left, Vector) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@_operation(lambda value, positive, otherwise: value)
def if_positive(builder: Any, result: Any, value: Any, positive: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", value, _constant(value, 0.0)), positive, otherwise)


@_operation(lambda value: value)
def exp(builder: Any, result: Any, value: Any) -> Any:
    """In single precision, of a value that is first held within ±80, so that nothing overflows or is subnormal."""

    def multiply_add(left: Any, right: Any, addend: Any) -> Any:
        return builder.fadd(builder.fmul(left, right, flags=["contract"]), addend, flags=["contract"])

    x = builder.fptrunc(value, ir.VectorType(ir.FloatType(), result.count))
    x = _clamp(builder, x, _constant(x, -80.0), _constant(x, 80.0))
    # Adding this rounds to a whole number, and leaves the exponent of that power of two in the lowest bits.
    rounder = _constant(x, 1.5 * 2**23 + 127)
    rounded = multiply_add(x, _constant(x, 1 / math.log(2)), rounder)
    rest = multiply_add(builder.fsub(rounded, rounder), _constant(x, -math.log(2)), x)
    series = _constant(x, 1 / math.factorial(6))
    for power in reversed(range(6)):
        series = multiply_add(series, rest, _constant(x, 1 / math.factorial(power)))
    bits = builder.bitcast(rounded, ir.VectorType(_INT32, result.count))
    return builder.fpext(builder.fmul(series, builder.bitcast(builder.shl(bits, _constant(bits, 23)), x.type)), result)


@_operation(lambda value, low, high: value)
def clamp(builder: Any, result: Any, value: Any, low: Any, high: Any) -> Any:
    """A NaN stays one, and as a bound it is none."""
    return _clamp(builder, value, low, high)


def _clamp(builder: Any, value: Any, low: Any, high: Any) -> Any:
    value = builder.select(builder.fcmp_ordered(">", low, value), low, value)
    return builder.select(builder.fcmp_ordered("<", high, value), high, value)


@_operation(lambda gradient, value, low, high: gradient)
def unclamped(builder: Any, result: Any, gradient: Any, value: Any, low: Any, high: Any) -> Any:
    """`gradient`, with zeros where `value` has reached a bound."""
    reached = builder.or_(builder.fcmp_ordered("<=", value, low), builder.fcmp_ordered(">=", value, high))
    return builder.select(reached, ir.Constant(result, None), gradient)


@_operation(lambda value: value.dtype)
def total(builder: Any, result: Any, value: Any) -> Any:
    """The sum of the lanes."""
    while (half := value.type.count // 2) > 0:
        value = builder.fadd(*(_shuffle(builder, value, value, range(at, at + half)) for at in (0, half)))
    return builder.extract_element(value, _INT32(0))


@_operation(lambda left, right: Vector(left.dtype, LANES))
def dot(builder: Any, result: Any, left: Any, right: Any) -> Any:
    """One register whose lanes add up to the inner product."""
    products = [
        builder.fmul(a, b, flags=["contract"])
        for a, b in zip(_registers(builder, left), _registers(builder, right), strict=True)
    ]
    summed = products[0]
    for product in products[1:]:
        summed = builder.fadd(product, summed, flags=["contract"])
    return summed


@_operation(lambda start: Vector(start.dtype, LANES))
def totals(builder: Any, result: Any, start: Any) -> Any:
    """The sums of `LANES` registers that follow each other in memory, in one register."""
    rows = [_load(builder, builder.gep(start, [_INT64(index * LANES)]), LANES) for index in range(LANES)]
    step = 1
    while len(rows) > 1:
        rows = [builder.fadd(*_exchange(builder, rows[at], rows[at + 1], step)) for at in range(0, len(rows), 2)]
        step *= 2
    return rows[0]


def _pixel_pointers(builder: Any, tensor: Any, offsets: Any, spare: Any) -> list[Any]:
    spare = builder.bitcast(spare, tensor.type)
    loaded = (builder.load(builder.gep(offsets, [_INT64(index)])) for index in range(LANES))
    return [builder.select(builder.icmp_signed("<", at, _INT64(0)), spare, builder.gep(tensor, [at])) for at in loaded]


def _row_pointers(builder: Any, rows: Any, pitch: Any) -> list[Any]:
    return [builder.gep(rows, [builder.mul(pitch, _INT64(index))]) for index in range(LANES)]


@_operation(lambda *_: types.none)
def pixels_to_rows(builder: Any, result: Any, tensor: Any, offsets: Any, zeros: Any, rows: Any, pitch: Any) -> None:
    """Transpose `LANES` channels of `LANES` pixels into rows `pitch` apart. A negative offset reads `zeros`."""
    loaded = [_load(builder, start, LANES) for start in _pixel_pointers(builder, tensor, offsets, zeros)]
    for start, value in zip(_row_pointers(builder, rows, pitch), _transpose(builder, loaded), strict=True):
        _store(builder, start, value)


@_operation(lambda *_: types.none)
def transpose_square(builder: Any, result: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> None:
    loaded = [_load(builder, start, LANES) for start in _row_pointers(builder, source, source_pitch)]
    for start, value in zip(_row_pointers(builder, target, target_pitch), _transpose(builder, loaded), strict=True):
        _store(builder, start, value)
