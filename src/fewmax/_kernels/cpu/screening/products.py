"""A tile of int8 matrix products, in the best instructions that the processor has.

Classes lie in strips of 16. Four columns of a class make a 32-bit word, and `words[s, i]` holds
word i of every class of strip s. One instruction multiplies those by a query's word i.

Without VNNI, x86 can only add neighbouring products, into 16 bits, and to widen those costs a
second multiplication. So a tile sums a chunk of words in 16 bits, and widens once for the chunk.
`rounding.py` scales each query so that those sums fit.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._compat import cpu_features
from fewmax._kernels.cpu.lanes import Lanes

STRIP, HEIGHT = 16, 6  # classes in a strip, and queries in a tile
CHUNK = 8  # words that are summed in 16 bits
_INT = ir.IntType(32)


class Instructions(NamedTuple):
    """How one kind of processor multiplies bytes. The names of intrinsics are LLVM's."""

    feature: str
    lanes: int  # words in a register
    multiply: str
    widen: str = ""  # from pairs of 16-bit sums to 32 bits, if `multiply` gives 16-bit ones
    strips: int = 1  # in a tile, whose sums fill most of the registers
    limit: int = 127  # a class's numbers go from −limit to limit, and a query's from −127 to 127
    zero_point: int = 128  # is added to a class's numbers, since x86 wants one factor unsigned


CHOICES = (
    Instructions(feature="+avx512vnni", lanes=16, multiply="x86.avx512.vpdpbusd.512", strips=4),
    Instructions(
        feature="+avx512bw",
        lanes=16,
        multiply="x86.avx512.pmaddubs.w.512",
        widen="x86.avx512.pmaddw.d.512",
        strips=4,
        limit=63,  # the sum of two products must fit in 16 bits
        zero_point=64,
    ),
    Instructions(feature="+avxvnni", lanes=8, multiply="x86.avx512.vpdpbusd.256"),
    Instructions(
        feature="+avx2",
        lanes=8,
        multiply="x86.avx2.pmadd.ub.sw",
        widen="x86.avx2.pmadd.wd",
        limit=63,
        zero_point=64,
    ),
    Instructions(
        feature="+dotprod", lanes=4, multiply="aarch64.neon.sdot.v4i32.v16i8", zero_point=0
    ),
)
PORTABLE = Instructions(feature="", lanes=4, multiply="", zero_point=0)
BEST = next((kind for kind in CHOICES if kind.feature in cpu_features().split(",")), PORTABLE)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments)


def _split(builder: Any, words: Any, bits: int) -> Any:
    """The same register, as lanes of that many bits."""
    return builder.bitcast(words, ir.VectorType(ir.IntType(bits), words.type.count * 32 // bits))


def emit_dot(builder: Any, kind: Instructions, sums: Any, classes: Any, query: Any) -> Any:
    """In each 32-bit lane, `sums` plus the four products of the bytes of `classes` and `query`.

    If `kind.widen`, each lane holds two 16-bit sums instead, which get two products each.
    """
    words, factors = sums.type, [_split(builder, factor, 8) for factor in (classes, query)]
    if kind.widen:
        halves = _split(builder, sums, 16)
        pairs = _call(builder, kind.multiply, halves.type, *factors)
        return builder.bitcast(builder.add(halves, pairs), words)
    if kind.zero_point:
        return _call(builder, kind.multiply, words, sums, classes, query)
    if kind.multiply:
        return _call(builder, kind.multiply, words, sums, *factors)
    wide = ir.VectorType(_INT, 4 * kind.lanes)
    products = builder.mul(*(builder.sext(factor, wide) for factor in factors))
    for byte in range(4):
        order = words([*range(byte, 4 * kind.lanes, 4)])
        sums = builder.add(sums, builder.shuffle_vector(products, products, order))
    return sums


def emit_widen(builder: Any, kind: Instructions, sums: Any) -> Any:
    """Add up each lane's two 16-bit sums."""
    halves = _split(builder, sums, 16)
    return _call(builder, kind.widen, sums.type, halves, halves.type([1] * 2 * kind.lanes))


def _forbid_unrolling(module: Any, back_edge: Any) -> None:
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, hint)  # LLVM requires a loop's node to name itself first
    back_edge.set_metadata("llvm.loop", loop)


class _Tile:
    """Writes the code of one tile. Sums are variables, in a list for each query."""

    def __init__(self, builder: Any, arrays: dict[str, Any], first: Any, strips: int) -> None:
        self.builder, self.arrays, self.index = builder, arrays, first.type
        self.vector = ir.VectorType(_INT, BEST.lanes)
        self.left = builder.mul(first, self.index(STRIP))
        self.columns = range(0, strips * STRIP, BEST.lanes)
        self.examples = [builder.load(self.address("examples", row)) for row in range(HEIGHT)]
        self.depth = builder.extract_value(arrays["classes.words"].shape, 1)

    def address(self, name: str, *offsets: Any) -> Any:
        """Of the element of an array at the sum of `offsets`."""
        address = self.arrays[name].data
        for offset in offsets:
            step = self.index(offset) if isinstance(offset, int) else offset
            address = self.builder.gep(address, [step])
        return address

    def repeated(self, name: str, row: Any, column: Any) -> Any:
        """An element of an int32 matrix, in every lane."""
        builder, blank = self.builder, self.vector(None)
        start = builder.mul(row, builder.extract_value(self.arrays[name].shape, 1))
        word = builder.load(self.address(name, start, column))
        single = builder.insert_element(blank, word, _INT(0))
        return builder.shuffle_vector(single, single, blank)

    def variables(self, starts: list[Any]) -> list[list[Any]]:
        return [
            [cgutils.alloca_once_value(self.builder, start) for _ in self.columns]
            for start in starts
        ]

    def sum_words(self, chunk: Any, start: Any, stop: Any) -> list[list[Any]]:
        builder, index = self.builder, self.index
        sums = self.variables([self.repeated("queries.starts", n, chunk) for n in self.examples])
        strips = [builder.add(self.left, index(j - j % STRIP)) for j in self.columns]
        with cgutils.for_range(builder, stop, start) as loop:
            step, classes = builder.mul(loop.index, index(STRIP)), []
            for strip, j in zip(strips, self.columns, strict=True):
                home = self.address(
                    "classes.words", builder.mul(strip, self.depth), step, j % STRIP
                )
                classes.append(
                    builder.load(builder.bitcast(home, self.vector.as_pointer()), align=4)
                )
            for n, row in zip(self.examples, sums, strict=True):
                query = self.repeated("queries.words", n, loop.index)
                for total, part in zip(row, classes, strict=True):
                    builder.store(emit_dot(builder, BEST, builder.load(total), part, query), total)
            last_block = builder.basic_block
        if BEST.widen:  # two turns at once would need more registers than there are
            _forbid_unrolling(builder.module, last_block.terminator)
        return sums

    def sum_chunks(self) -> list[list[Any]]:
        builder, sums = self.builder, self.variables([self.vector(None)] * HEIGHT)
        chunks = builder.extract_value(self.arrays["queries.starts"].shape, 1)
        with cgutils.for_range(builder, chunks) as loop:
            start = builder.mul(loop.index, self.index(CHUNK))
            stop = builder.add(start, self.index(CHUNK))
            stop = builder.select(builder.icmp_signed("<", stop, self.depth), stop, self.depth)
            for totals, parts in zip(sums, self.sum_words(loop.index, start, stop), strict=True):
                for total, part in zip(totals, parts, strict=True):
                    widened = emit_widen(builder, BEST, builder.load(part))
                    builder.store(builder.add(builder.load(total), widened), total)
        return sums

    def write_scores(self) -> None:
        builder, size, zero = self.builder, BEST.lanes, self.index(0)
        sums = self.sum_chunks() if BEST.widen else self.sum_words(zero, zero, self.depth)
        width = builder.extract_value(self.arrays["scores"].shape, 1)
        factors = [builder.load(self.address("queries.scales", n)) for n in self.examples]
        for column, j in enumerate(self.columns):
            scale = Lanes.load(builder, self.address("classes.scales", self.left, j), size)
            offset = Lanes.load(builder, self.address("classes.offsets", self.left, j), size)
            for row, totals in enumerate(sums):
                floats = ir.VectorType(ir.FloatType(), size)
                total = Lanes(builder, builder.sitofp(builder.load(totals[column]), floats))
                score = total * Lanes.repeat(builder, factors[row], size) * scale + offset
                start = builder.mul(width, self.index(row))
                score.store(self.address("scores", start, self.left, j))


def _tile(strips: int) -> Any:
    """The intrinsic that fills `scores[:, 16·first : 16·(first + strips)]`."""

    def tile(
        typing_context: Any, scores: Any, queries: Any, examples: Any, classes: Any, first: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            typed = {"scores": (scores, args[0]), "examples": (examples, args[2])}
            for name, record, value in (
                ("queries", queries, args[1]),
                ("classes", classes, args[3]),
            ):
                for i, field in enumerate(record.fields):
                    typed[f"{name}.{field}"] = record[i], builder.extract_value(value, i)
            arrays = {
                name: context.make_array(kind)(context, builder, value)
                for name, (kind, value) in typed.items()
            }
            _Tile(builder, arrays, args[4], strips).write_scores()
            return context.get_dummy_value()

        return types.void(scores, queries, examples, classes, types.intp), generate

    return intrinsic(tile)


# (scores, queries, examples, classes, first), for the records of `rounding.py`: row i of `scores`
# gets the rough scores of query `examples[i]`, for a few strips or for one, from strip `first` on.
TILE_STRIPS = BEST.strips
score_strips, score_strip = _tile(TILE_STRIPS), _tile(1)
