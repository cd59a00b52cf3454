"""Sixteen float32 lanes as a Numba type.

Numba's own vectoriser gives up on a recurrence. These intrinsics emit LLVM's portable vector operations instead. They
are compiled on the machine that runs them, where a vector becomes one AVX-512 register, two of AVX2 or four of NEON.
Nothing is marked fast-math, so the arithmetic is exactly what the kernels spell out.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

LANES, TILE_SIDE = 16, 8
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# A long chain of dependent operations leaves the processor waiting, so those work on four registers or more at once.
WIDE = 4 if "+avx512f" in _FEATURES else 2
FLOAT32, BFLOAT16, FLOAT16 = range(3)
_I32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"fedaim_f32x{lanes}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), numba_type.lanes))


vector, wide_vector = _VectorType(LANES), _VectorType(WIDE * LANES)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _call(builder: Any, name: str, *arguments: Any) -> Any:
    floats = arguments[0].type
    kind, full_name = ir.FunctionType(floats, [floats] * len(arguments)), f"llvm.{name}.v{floats.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), arguments)


def _lanewise(emit: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """An intrinsic's signature and code. A number or a narrower vector is repeated to fit the widest."""
    result = wide_vector if wide_vector in arguments else vector

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fitted = []
        for value, kind in zip(values, signature.args, strict=True):
            if not isinstance(kind, _VectorType):
                number = context.cast(builder, value, kind, types.float32)
                value = builder.insert_element(ir.VectorType(number.type, 1)(ir.Undefined), number, _I32(0))
            fitted.append(_shuffle(builder, value, value, [i % value.type.count for i in range(result.lanes)]))
        return emit(builder, *fitted)

    return result(*arguments), generate


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _lanewise(lambda builder, x: x, (number,))


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(lambda builder, *abc: _call(builder, "fmuladd", *abc), (a, b, c))


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return _lanewise(lambda builder, x: _call(builder, "fabs", x), (x,))


@intrinsic
def if_negative(_: Any, x: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, x.type(0.0)), then, otherwise)

    return _lanewise(emit, (x, then, otherwise))


# Adding this rounds to a whole number k and leaves k + 127, a float's exponent field, in the low bits.
ROUNDER = 1.5 * 2**23 + 127


@intrinsic
def power_of_two(_: Any, rounded: Any) -> Any:
    """2 ** k from k + ROUNDER: zero where it underflows, infinity where it overflows."""

    def emit(builder: Any, rounded: Any) -> Any:
        ints = ir.VectorType(_I32, rounded.type.count)
        bits = builder.bitcast(rounded, ints)
        for comparison, bound in (("<", ints(0x4B400000)), (">", ints(0x4B4000FF))):
            bits = builder.select(builder.icmp_signed(comparison, bits, bound), bound, bits)
        return builder.bitcast(builder.shl(bits, ints(23)), rounded.type)

    return _lanewise(emit, (rounded,))


@intrinsic
def times_power_of_two(_: Any, x: Any, rounded: Any) -> Any:
    """x * 2 ** k from k + 1.5 * 2 ** 23, by adding to the exponent field. The result must be a normal float."""

    def emit(builder: Any, x: Any, rounded: Any) -> Any:
        ints = ir.VectorType(_I32, x.type.count)
        return builder.bitcast(
            builder.add(builder.bitcast(x, ints), builder.shl(builder.bitcast(rounded, ints), ints(23))), x.type
        )

    return _lanewise(emit, (x, rounded))


@intrinsic
def all_below(_: Any, x: Any, bound: Any) -> Any:
    """False if any lane is NaN."""
    signature, compare = _lanewise(lambda builder, x, bound: builder.fcmp_ordered("<", x, bound), (x, bound))

    def generate(context: Any, builder: Any, *arguments: Any) -> Any:
        bits = builder.bitcast(compare(context, builder, *arguments), ir.IntType(signature.return_type.lanes))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(x, bound), generate


@intrinsic
def greatest(_: Any, x: Any) -> Any:
    """The greatest lane, in every lane."""

    def emit(builder: Any, x: Any) -> Any:
        for distance in (8, 4, 2, 1):
            other = _shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)])
            x = builder.select(builder.fcmp_ordered(">", x, other), x, other)
        return x

    return _lanewise(emit, (x,))


def _entry(builder: Any, listed: Any, i: Any) -> Any:
    return _at(builder, listed, builder.mul(i, i.type(8)), i.type)


@intrinsic
def list_address(_: Any, listed: Any, i: Any, address: Any) -> Any:
    """Writes entry i of a list of addresses."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _entry(builder, *values[:2]))

    return types.void(*(types.int64,) * 3), generate


@intrinsic
def prefetch_listed(_: Any, listed: Any, i: Any) -> Any:
    """A hint, harmless whatever the entry holds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.inttoptr(builder.load(_entry(builder, *values), typ=values[0].type), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _I32(0), _I32(2), _I32(1)])  # for reading, into L2, data

    return types.void(types.int64, types.int64), generate


def _define_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b), (a, b))

    overload(python_operator, strict=False)(
        lambda a, b: (lambda a, b: apply(a, b)) if {vector, wide_vector} & {a, b} else None
    )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)


@intrinsic
def backwards(_: Any, x: Any) -> Any:
    return _lanewise(lambda builder, x: _shuffle(builder, x, x, list(range(LANES))[::-1]), (x,))


def _folding(size: int) -> Any:
    @intrinsic
    def fold(_: Any, a: Any, b: Any) -> Any:
        """Lays two vectors end to end, and adds each block of `size` lanes to its neighbour."""
        even = [lane for lane in range(2 * LANES) if not lane & size]
        halves = even, [lane + size for lane in even]
        return _lanewise(lambda builder, a, b: builder.fadd(*(_shuffle(builder, a, b, h) for h in halves)), (a, b))

    return fold


# Folding sixteen vectors by 8, 4, 2 and 1 in turn leaves the sum of each in one lane.
fold_8, fold_4, fold_2, fold_1 = map(_folding, (8, 4, 2, 1))


def _at(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer())


@intrinsic
def transpose_tile(_: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> Any:
    """8 x 8 float32 numbers, from one address to another. A row is so many bytes after the last."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        row, side = ir.VectorType(ir.FloatType(), TILE_SIDE), range(TILE_SIDE)
        sources, targets = (
            [_at(builder, start, builder.mul(step, step.type(i)), row) for i in side]
            for start, step in (values[:2], values[2:])
        )
        x = [builder.load(place, align=4, typ=row) for place in sources]
        for low in ([0, 8, 1, 9, 4, 12, 5, 13], [0, 1, 8, 9, 4, 5, 12, 13], [0, 1, 2, 3, 8, 9, 10, 11]):
            high = [lane + (4 if low[2] == 2 else 2) for lane in low]
            x = [_shuffle(builder, a, b, half) for half in (low, high) for a, b in zip(x[::2], x[1::2], strict=True)]
        for i, place in zip((0, 2, 1, 3, 4, 6, 5, 7), targets, strict=True):
            builder.store(x[i], place, align=4)

    return types.void(*(types.int64,) * 4), generate


@intrinsic
def load_spread(_: Any, address: Any) -> Any:
    """A wide vector of the float32 numbers from this address on, each repeated to fill one vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one, parts = ir.VectorType(ir.FloatType(), 1), []
        for i in range(WIDE):
            number = builder.load(_at(builder, values[0], values[0].type(4 * i), one), align=4, typ=one)
            parts.append(_shuffle(builder, number, number, [0] * LANES))
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_shuffle(builder, a, b, list(range(2 * a.type.count))) for a, b in pairs]
        return parts[0]

    return wide_vector(types.int64), generate


def _widen(builder: Any, stored: Any, kind: int, shaped: Callable[[Any], Any]) -> Any:
    if kind == BFLOAT16:
        bits = builder.shl(builder.zext(stored, shaped(_I32)), shaped(_I32)(16))
        return builder.bitcast(bits, shaped(ir.FloatType()))
    return builder.fpext(stored, shaped(ir.FloatType())) if kind == FLOAT16 else stored


def _narrow(builder: Any, value: Any, kind: int, shaped: Callable[[Any], Any]) -> Any:
    if kind == BFLOAT16:  # to nearest, ties to even; NaN stays NaN
        ints = shaped(_I32)
        bits = builder.bitcast(value, ints)
        bias = builder.add(builder.and_(builder.lshr(bits, ints(16)), ints(1)), ints(0x7FFF))
        rounded = builder.lshr(builder.add(bits, bias), ints(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, ints(0x7FC0), rounded), shaped(ir.IntType(16)))
    return builder.fptrunc(value, shaped(ir.HalfType())) if kind == FLOAT16 else value


def _access(value_type: Any, is_store: bool) -> Any:
    """Code that loads or stores at (address, kind, index), converting from or to the kind's type."""

    def shaped(element: Any) -> Any:
        return ir.VectorType(element, value_type.lanes) if isinstance(value_type, _VectorType) else element

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, kind, index = values[:3]
        result = cgutils.alloca_once(builder, shaped(ir.FloatType()))
        for code, element in enumerate((ir.FloatType(), ir.IntType(16), ir.HalfType())):
            with builder.if_then(builder.icmp_signed("==", kind, kind.type(code))):
                size = 4 if code == FLOAT32 else 2
                # Summed as integers: LLVM then reaches all of a loop's rows from one register.
                byte = builder.add(address, builder.mul(index, index.type(size)))
                place = builder.inttoptr(byte, shaped(element).as_pointer())
                if is_store:
                    builder.store(_narrow(builder, values[3], code, shaped), place, align=size)
                else:
                    stored = builder.load(place, align=size, typ=shaped(element))
                    builder.store(_widen(builder, stored, code, shaped), result)
        return None if is_store else builder.load(result)

    place = (types.int64,) * 3
    return types.void(*place, value_type) if is_store else value_type(*place), generate


@intrinsic
def load(_: Any, address: Any, kind: Any, index: Any) -> Any:
    return _access(vector, is_store=False)


@intrinsic
def store(_: Any, address: Any, kind: Any, index: Any, value: Any) -> Any:
    return _access(value, is_store=True)


@intrinsic
def load_wide(_: Any, address: Any, kind: Any, index: Any) -> Any:
    return _access(wide_vector, is_store=False)


@intrinsic
def load_one(_: Any, address: Any, kind: Any, index: Any) -> Any:
    return _access(types.float32, is_store=False)


@intrinsic
def store_one(_: Any, address: Any, kind: Any, index: Any, value: Any) -> Any:
    return _access(types.float32, is_store=True)
