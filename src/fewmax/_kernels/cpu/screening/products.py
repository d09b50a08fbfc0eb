"""A tile of int8 matrix products, in the best instructions that the processor has.

Classes lie in strips of 16. Four columns of a class make a 32-bit word, and `words[s, i]` holds
word i of every class of strip s. One instruction multiplies those by a query's word i.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._compat import cpu_features
from fewmax._kernels.cpu.lanes import Lanes

STRIP, HEIGHT = 16, 6  # classes in a strip, and queries in a tile
_INT = ir.IntType(32)


class Instructions(NamedTuple):
    feature: str  # as LLVM names it
    lanes: int  # words in a register
    strips: int  # in a tile, whose sums fill most of the registers
    limit: int  # a class's numbers go from −limit to limit, and a query's from −127 to 127
    zero_point: int  # is added to a class's numbers, since x86 wants one factor unsigned
    intrinsics: tuple[str, ...]


# vpmaddubsw adds two products in 16 bits, which leaves seven bits for a class's numbers.
CHOICES = (
    Instructions("+avx512vnni", 16, 4, 127, 128, ("x86.avx512.vpdpbusd.512",)),
    Instructions(
        "+avx512bw", 16, 4, 63, 64, ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512")
    ),
    Instructions("+avxvnni", 8, 1, 127, 128, ("x86.avx512.vpdpbusd.256",)),
    Instructions("+avx2", 8, 1, 63, 64, ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd")),
    Instructions("+dotprod", 4, 1, 127, 0, ("aarch64.neon.sdot.v4i32.v16i8",)),
)
PORTABLE = Instructions("", 4, 1, 127, 0, ())
BEST = next((each for each in CHOICES if each.feature in cpu_features().split(",")), PORTABLE)


def emit_dot(builder: Any, kind: Instructions, sums: Any, classes: Any, query: Any) -> Any:
    """In each 32-bit lane, `sums` plus the four products of the bytes of `classes` and `query`."""
    words, size = sums.type, kind.lanes
    octets, halves = ir.VectorType(ir.IntType(8), 4 * size), ir.VectorType(ir.IntType(16), 2 * size)

    def call(name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
        return builder.call(function, arguments)

    if len(kind.intrinsics) == 1 and kind.zero_point:
        return call(kind.intrinsics[0], words, sums, classes, query)
    factors = [builder.bitcast(each, octets) for each in (classes, query)]
    if len(kind.intrinsics) == 1:
        return call(kind.intrinsics[0], words, sums, *factors)
    if kind.intrinsics:
        pairs = call(kind.intrinsics[0], halves, *factors)
        return builder.add(sums, call(kind.intrinsics[1], words, pairs, halves([1] * 2 * size)))
    wide = ir.VectorType(_INT, 4 * size)
    products = builder.mul(*(builder.sext(each, wide) for each in factors))
    for byte in range(4):
        order = words([*range(byte, 4 * size, 4)])
        sums = builder.add(sums, builder.shuffle_vector(products, products, order))
    return sums


def _tile(strips: int) -> Any:
    """The intrinsic that fills `scores[:, 16·first : 16·(first + strips)]`."""

    def tile(
        typing_context: Any, scores: Any, queries: Any, examples: Any, classes: Any, first: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def arrays(index: int) -> list[Any]:
                parts = zip(
                    signature.args[index], cgutils.unpack_tuple(builder, args[index]), strict=True
                )
                return [context.make_array(kind)(context, builder, part) for kind, part in parts]

            def at(array: Any, *terms: Any) -> Any:
                address = array.data
                for term in terms:
                    address = builder.gep(address, [index(term) if isinstance(term, int) else term])
                return address

            def repeated(word: Any) -> Any:
                single = builder.insert_element(vector(None), word, _INT(0))
                return builder.shuffle_vector(single, single, vector(None))

            index, size, vector = args[4].type, BEST.lanes, ir.VectorType(_INT, BEST.lanes)
            out, ids = (
                context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2)
            )
            (query_words, query_scales, starts, _), (words, scales, offsets) = arrays(1), arrays(3)
            depth, width = (builder.extract_value(each.shape, 1) for each in (words, out))
            rows = [builder.load(at(ids, row)) for row in range(HEIGHT)]
            columns, left = range(0, strips * STRIP, size), builder.mul(args[4], index(STRIP))
            begins = [builder.mul(builder.add(left, index(j - j % STRIP)), depth) for j in columns]
            sums = [
                [cgutils.alloca_once_value(builder, start) for _ in columns]
                for start in [repeated(builder.load(at(starts, n))) for n in rows]
            ]
            with cgutils.for_range(builder, depth) as loop:
                step = builder.mul(loop.index, index(STRIP))
                places = (
                    at(words, b, step, j % STRIP) for b, j in zip(begins, columns, strict=True)
                )
                loaded = [
                    builder.load(builder.bitcast(p, vector.as_pointer()), align=4) for p in places
                ]
                for n, homes in zip(rows, sums, strict=True):
                    query = repeated(
                        builder.load(at(query_words, builder.mul(n, depth), loop.index))
                    )
                    for home, part in zip(homes, loaded, strict=True):
                        builder.store(
                            emit_dot(builder, BEST, builder.load(home), part, query), home
                        )

            factors = [Lanes.repeat(builder, builder.load(at(query_scales, n)), size) for n in rows]
            for column, j in enumerate(columns):
                scale, offset = (
                    Lanes.load(builder, at(each, left, j), size) for each in (scales, offsets)
                )
                for row, homes in enumerate(sums):
                    total = builder.sitofp(
                        builder.load(homes[column]), ir.VectorType(ir.FloatType(), size)
                    )
                    score = Lanes(builder, total) * factors[row] * scale + offset
                    score.store(at(out, builder.mul(width, index(row)), left, j))
            return context.get_dummy_value()

        return types.void(scores, queries, examples, classes, types.intp), generate

    return intrinsic(tile)


# (scores, queries, examples, classes, first), for the records of `rounding.py`: row i of `scores`
# gets the rough scores of query `examples[i]`, for a few strips or for one, from strip `first` on.
TILE_STRIPS = BEST.strips
score_strips, score_strip = _tile(TILE_STRIPS), _tile(1)
