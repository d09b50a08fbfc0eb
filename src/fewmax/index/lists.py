"""faiss's inverted lists of 4-bit product codes, set up for inner products with a bias.

A class is the vector [row, offset] and a query is [hidden, 1]. Both go through one linear map that
keeps their products and whitens the queries, so that an error costs the same in any direction.

A stock "IVF,PQx4fsr,RFlat" index can be faster on 100,000 classes. On the 689,517 of
docs/serving.md it is slower for the same recall, and it keeps a copy of the table.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from fewmax._app.arrays import Arrays
from fewmax._kernels.cpu.block_scores import block_scores
from fewmax._kernels.cpu.jit import Floats, Ints, serial
from fewmax._kernels.cpu.vector import dot

LISTS_PER_ROOT, POINTS_PER_LIST, ROUNDS = 6, 36, 6
CODE_POINTS, SPAN = 1 << 14, 1 << 16
# A class's reach is its mean score plus this many standard deviations. Long rows with a high bias
# are among the best for queries far from them, so those with the most reach are in more lists.
DEVIATIONS, SPILLED_SHARES = 4.0, (0.7, 0.35, 0.12)
# Every search scores so many classes with the most reach, which the codes would clip, and as many
# with the highest offsets, which are the best for a short query.
ALWAYS_SCORED = 100
EXPLAINED = 0.7  # of a vector's part along one centroid, taken away to choose its next
# A class is placed anew once its code's squared error is this many times that of a new code.
STALE_ERROR = 1.5
GRID = np.linspace(-2.5, 2.5, 16, dtype=np.float32)  # the best even one for a standard normal
SPARE_LISTS = 1.5  # so many times the lists to visit are found on that grid, and scored again
QUERY_BY_QUERY = 11  # faiss's default sorts a batch by list, which costs one query a seventh more

UPDATE_ARRAYS = {"centre", "mean_query", "spill_reaches", "largest_error", "outliers"}

VectorsOf = Callable[[Tensor], Tensor]
Entries = tuple[Ints, Ints, NDArray[np.uint8]]  # lists, classes and codes


def load_faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise ImportError(
            "an index needs the faiss-cpu package: pip install 'fewmax[index]'"
        ) from None
    if tuple(map(int, faiss.__version__.split(".")[:2])) < (1, 16):
        raise ImportError(  # it scans the wrong lists for rows of over 1,024 numbers
            f"an index needs faiss 1.16 or later, and this is {faiss.__version__}: "
            "pip install 'faiss-cpu>=1.16'"
        )
    return faiss


@functools.cache
def keep_forks_to_one_thread() -> None:
    """A forked worker would wait for ever for the OpenMP threads of its parent."""

    def in_child() -> None:
        load_faiss().omp_set_num_threads(1)
        torch.set_num_threads(1)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def build(vectors: VectorsOf, classes: Tensor, offsets: Tensor, queries: Tensor) -> Arrays:
    """The arrays of `Lists`. `vectors` gives those of some of `classes`."""
    faiss, generator = load_faiss(), torch.Generator().manual_seed(0)

    def some(ids: Tensor, count: int) -> Tensor:
        return ids[torch.randperm(len(ids), generator=generator, device="cpu")[:count]]

    centre = vectors(some(classes, SPAN)).mean(0)
    forward, backward = _whitening(queries, generator)

    def mapped(ids: Tensor) -> Tensor:
        return (vectors(ids) - centre) @ forward

    mean_query = (queries @ backward).mean(0)
    reach = torch.cat([_reach(mapped(part), mean_query) for part in classes.split(SPAN)])
    reach, order = reach.sort(descending=True)
    classes = classes[order]
    highest = classes[offsets[classes].topk(ALWAYS_SCORED).indices]
    count, dim = math.ceil(LISTS_PER_ROOT * math.sqrt(len(classes))), forward.shape[1]
    sample = mapped(some(classes[: max(count, len(classes) // 2)], POINTS_PER_LIST * count))
    directions = F.normalize(sample[:count])
    for _ in range(ROUNDS):  # spherical k-means, in which an empty cluster keeps its direction
        sums = (1e-9 * directions).index_add_(0, _nearest(sample, directions, []), sample)
        directions = F.normalize(sums)

    sample = sample[:CODE_POINTS]
    nearest = directions[_nearest(sample, directions, [])]
    length = (sample * nearest).sum(1).mean().clamp(min=1e-6)
    coder = faiss.ProductQuantizer(dim, dim // 2, 4)
    coder.cp.min_points_per_centroid = 1
    coder.train(residuals := (sample - length * nearest).numpy())
    errors = _errors(coder, coder.compute_codes(residuals), residuals)

    arrays = {
        "query_map": backward.contiguous().numpy(),
        "centroids": (length * directions).numpy(),
        "codebook": faiss.vector_to_array(coder.centroids).reshape(dim // 2, 16, 2),
        "centre": centre.numpy(),
        "mean_query": mean_query.numpy(),
        "spill_reaches": reach[[int(share * len(reach)) for share in SPILLED_SHARES]].numpy(),
        "largest_error": 2 * np.quantile(errors, [0.999]).astype(np.float32),
        "outliers": np.union1d(classes[:ALWAYS_SCORED].numpy(), highest.numpy()),
    }
    return arrays | _joined(list(_Coder(arrays, vectors).place(classes)), count)


def update(
    arrays: Arrays, vectors: VectorsOf, classes: Tensor, may_have_moved: Tensor
) -> tuple[Arrays, int]:
    """The same lists, holding `classes` as they are now, and how many had to be placed.

    A class that the old codebook cannot describe becomes an outlier, which every search scores.

    Args:
        may_have_moved: booleans, for every class of the head.
    """
    coder, sizes, members = _Coder(arrays, vectors), arrays["list_sizes"], arrays["members"]
    lists, codes = np.repeat(np.arange(len(sizes)), sizes), arrays["codes"]
    size = max(len(may_have_moved), members.max() + 1)
    is_wanted, has_good_code, is_stale = np.zeros((3, size), bool)
    is_wanted[classes.numpy()] = True
    is_suspect = is_wanted & np.pad(may_have_moved.numpy(), (0, size - len(may_have_moved)))
    has_good_code[members] = ~is_suspect[members]
    suspects = np.flatnonzero(is_suspect[members])
    for start in range(0, len(suspects), SPAN):
        ids = members[part := suspects[start : start + SPAN]]
        errors, least_errors = coder.errors((lists[part], ids, codes[part]))
        is_stale[ids[errors > STALE_ERROR * least_errors]] = True
        has_good_code[ids[errors <= coder.largest_error]] = True
    stays = is_wanted & has_good_code & ~is_stale
    new, kept = torch.from_numpy(np.flatnonzero(is_wanted & ~stays)), stays[members]
    entries = [(lists[kept], members[kept], codes[kept]), *coder.place(new)]
    old_outliers = arrays["outliers"][is_wanted[arrays["outliers"]]]
    outliers = np.unique(np.concatenate([old_outliers, *coder.outliers]))
    return arrays | _joined(entries, len(sizes)) | {"outliers": outliers}, len(new)


class _Coder:
    """Gives classes their lists and their codes, by the centroids and the codebook of `arrays`."""

    def __init__(self, arrays: Arrays, vectors: VectorsOf) -> None:
        faiss, self._vectors = load_faiss(), vectors
        self._centre, self._mean_query, self._centroids, backward = (
            torch.from_numpy(arrays[name])
            for name in ("centre", "mean_query", "centroids", "query_map")
        )
        self._forward = torch.linalg.pinv(backward.double()).T.float()
        self._spill_reaches = arrays["spill_reaches"].tolist()
        self.largest_error = arrays["largest_error"][0]
        self.outliers: list[Ints] = []  # placed with a poor code, and with the reach to be missed
        self._quantiser = faiss.ProductQuantizer(backward.shape[1], backward.shape[1] // 2, 4)
        faiss.copy_array_to_vector(arrays["codebook"].ravel(), self._quantiser.centroids)

    def place(self, classes: Tensor) -> Iterator[Entries]:
        directions = F.normalize(self._centroids)
        for ids in classes.split(SPAN):
            whole = self._mapped(ids)
            reach, order = _reach(whole, self._mean_query).sort(descending=True)
            ids, whole, homes = ids[order], whole[order], list[Tensor]()
            rest = whole
            for size in (len(ids), *(int((reach > least).sum()) for least in self._spill_reaches)):
                if size:
                    homes.append(_nearest(rest := rest[:size], directions, homes))
                    residuals = (whole[:size] - self._centroids[homes[-1]]).numpy()
                    codes = self._quantiser.compute_codes(residuals)
                    if len(homes) == 1:
                        is_poor = _errors(self._quantiser, codes, residuals) > self.largest_error
                        self.outliers.append(
                            ids.numpy()[is_poor & (reach.numpy() > self._spill_reaches[0])]
                        )
                    yield homes[-1].numpy(), ids[:size].numpy(), codes
                    along = directions[homes[-1]]
                    rest = rest - EXPLAINED * (rest * along).sum(1, keepdim=True) * along

    def errors(self, entries: Entries) -> tuple[Floats, Floats]:
        """The squared errors of the codes, and those that new codes would have."""
        lists, ids, codes = entries
        residuals = self._mapped(torch.from_numpy(ids)).numpy() - self._centroids.numpy()[lists]
        new = self._quantiser.compute_codes(residuals)
        return _errors(self._quantiser, codes, residuals), _errors(self._quantiser, new, residuals)

    def _mapped(self, ids: Tensor) -> Tensor:
        return (self._vectors(ids) - self._centre) @ self._forward


def _errors(quantiser: Any, codes: NDArray[np.uint8], residuals: Floats) -> Floats:
    return np.asarray(np.square(quantiser.decode(codes) - residuals).sum(1))


def _joined(entries: list[Entries], count: int) -> Arrays:
    lists, members, codes = map(np.concatenate, zip(*entries, strict=True))
    order, sizes = lists.argsort(kind="stable"), np.bincount(lists, minlength=count)
    return {"list_sizes": sizes.astype(np.int64), "members": members[order], "codes": codes[order]}


def _whitening(queries: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The maps for classes and for queries. A rotation spreads the bias over all the codes."""
    count, dim = queries.shape
    moments = queries.double().T @ queries.double() / count
    # Few queries say little of the directions that they miss. A median ignores huge dimensions.
    squares = moments.diagonal()[:-1]
    typical = queries[:, :-1].var(0).median().clamp(min=1e-4 * squares.mean() + 1e-12)
    squares += (0.05 + dim / (dim + count)) * typical
    values, axes = torch.linalg.eigh(moments)
    even = dim + dim % 2
    random = torch.randn(even, even, generator=generator, dtype=torch.float64, device="cpu")
    rotation, roots = torch.linalg.qr(random)[0][:dim], values.sqrt()
    return (axes * roots @ rotation).float(), (axes / roots @ rotation).float()


def _reach(vectors: Tensor, mean_query: Tensor) -> Tensor:
    means = vectors @ mean_query
    return means + DEVIATIONS * F.relu(vectors.square().sum(1) - means.square()).sqrt()


def _nearest(vectors: Tensor, directions: Tensor, taken: list[Tensor]) -> Tensor:
    """The direction with the largest product, among those that a vector has not `taken`."""
    found = []
    for start in range(0, len(vectors), 256):
        products = block_scores(vectors[start : start + 256], directions, None, False, None)
        for homes in taken:
            products.scatter_(1, homes[start : start + len(products), None], -torch.inf)
        found.append(products.numpy().argmax(1))  # several times as fast as torch's
    return torch.from_numpy(np.concatenate(found))


class Lists:
    """faiss is filled from checked arrays, so that it never parses a file."""

    def __init__(self, arrays: Arrays, dim: int, num_classes: int) -> None:
        faiss = load_faiss()
        sizes, members, codes = (arrays[name] for name in ("list_sizes", "members", "codes"))
        self.outliers = arrays.get("outliers", members[:0])
        self.count, even, self._map = len(sizes), dim + dim % 2, arrays["query_map"]
        for name, (dtype, *shape) in {
            "query_map": ("float32", dim, even),
            "centroids": ("float32", self.count, even),
            "codebook": ("float32", even // 2, 16, 2),
            "list_sizes": ("int64", self.count),
            "members": ("int64", sum(sizes.tolist())),
            "codes": ("uint8", len(members), (even + 2) // 4),
            # Version 1 lacks these.
            "centre": ("float32", dim),
            "mean_query": ("float32", even),
            "spill_reaches": ("float32", len(SPILLED_SHARES)),
            "largest_error": ("float32", 1),
            "outliers": ("int64", len(self.outliers)),
        }.items():
            if name in arrays and (arrays[name].dtype, *arrays[name].shape) != (dtype, *shape):
                raise ValueError(f"its {name} have the wrong shape or type")
            if name in arrays and dtype == "float32" and not np.isfinite(arrays[name]).all():
                raise ValueError(f"its {name} are not finite")
        in_range = (
            0 <= ids.min() <= ids.max() < num_classes
            for ids in (members, self.outliers)
            if len(ids)
        )
        if sizes.min() < 0 or not len(members) or not all(in_range):
            raise ValueError("its lists are out of range")

        centroids, codebook = arrays["centroids"], arrays["codebook"]
        self._moments = centroids.T @ centroids / np.float32(self.count)
        rough = faiss.IndexPQFastScan(even, even, 4, faiss.METRIC_INNER_PRODUCT)
        grids = centroids.mean(0)[:, None] + centroids.std(0)[:, None] * GRID
        faiss.copy_array_to_vector(grids.ravel(), rough.pq.centroids)
        rough.is_trained = True
        self._centroids = faiss.IndexRefineFlat(rough)
        self._centroids.k_factor = SPARE_LISTS
        self._centroids.add(centroids)
        shape = [even, self.count, even // 2, 4]
        plain = faiss.IndexIVFPQ(self._centroids, *shape, faiss.METRIC_INNER_PRODUCT)
        faiss.copy_array_to_vector(codebook.ravel(), plain.pq.centroids)
        for place, (start, end) in enumerate(pairwise([0, *sizes.cumsum().tolist()])):
            if start < end:
                pointers = faiss.swig_ptr(members[start:end]), faiss.swig_ptr(codes[start:end])
                plain.invlists.add_entries(place, end - start, *pointers)
        plain.is_trained, plain.ntotal = True, len(members)
        self._index = faiss.IndexIVFPQFastScan(plain)
        self._index.orig_invlists = None  # they go with `plain`
        self._index.implem = QUERY_BY_QUERY

    def search(self, queries: NDArray[np.float32], probes: int, size: int) -> NDArray[np.int64]:
        """About the best classes, (N, size), with repeats, and −1 where there are too few."""
        queries = queries @ self._map
        if not np.isfinite(queries).all():
            queries = np.nan_to_num(queries, posinf=0, neginf=0)
        return self._index.search(queries, size, params=_visiting(probes))[1]

    def noise(self, queries: NDArray[np.float32]) -> Floats:
        """For each query, the variance that coding adds to scores against their own, to a factor.

        Codes err alike in all directions, so it is large for a query that is long in a direction
        in which the classes hardly differ, unless the map was fitted to such queries.
        """
        mapped, ratios = queries @ self._map, np.empty(len(queries), np.float32)
        _norms_over_spreads(mapped, mapped @ self._moments, ratios)
        return ratios


@serial
def _norms_over_spreads(queries: Floats, products: Floats, ratios: Floats) -> None:
    for n in range(len(queries)):
        ratios[n] = dot(queries[n], queries[n]) / (abs(dot(queries[n], products[n])) + 1e-30)


@functools.lru_cache(64)
def _visiting(probes: int) -> Any:
    return load_faiss().SearchParametersIVF(nprobe=probes)
