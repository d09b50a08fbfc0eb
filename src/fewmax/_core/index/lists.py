"""faiss's inverted lists of 4-bit product codes, set up for inner products with a bias.

A class is the vector [row, offset] and a query is [hidden, 1]. Both go through one linear map that
keeps their products and whitens the queries, so that an error costs the same in any direction.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from fewmax._app.arrays import Arrays

LISTS_PER_ROOT, POINTS_PER_LIST, ROUNDS = 6, 36, 6
CODE_POINTS, SPAN = 1 << 14, 1 << 16
# A class's reach is its mean score plus this many standard deviations. Long rows with a high bias
# are among the best for queries far from them, so those with the most reach are in more lists.
DEVIATIONS, SPILLED_SHARES = 4.0, (0.7, 0.35, 0.12)
EXPLAINED = 0.7  # of a vector's part along one centroid, taken away to choose its next
GRID = np.linspace(-2.5, 2.5, 16, dtype=np.float32)  # the best even one for a standard normal
SPARE_LISTS = 1.5  # so many times the lists to visit are found on that grid, and scored again
QUERY_BY_QUERY = 11  # faiss's default sorts a batch by list, which costs one query a seventh more


def load_faiss() -> Any:
    try:
        import faiss
    except ImportError:
        raise ImportError(
            "an index needs the faiss-cpu package: pip install 'fewmax[index]'"
        ) from None
    if tuple(map(int, faiss.__version__.split(".")[:2])) < (1, 13):
        raise ImportError(  # given nprobe with a call, it scans the wrong lists
            f"an index needs faiss 1.13 or later, and this is {faiss.__version__}: "
            "pip install 'faiss-cpu>=1.13'"
        )
    return faiss


def build(vectors: Callable[[Tensor], Tensor], classes: Tensor, queries: Tensor) -> Arrays:
    """The arrays of `Lists`. `vectors` gives those of some of `classes`."""
    faiss, generator = load_faiss(), torch.Generator().manual_seed(0)

    def some(ids: Tensor, count: int) -> Tensor:
        return ids[torch.randperm(len(ids), generator=generator)[:count]]

    centre = vectors(some(classes, SPAN)).mean(0)
    forward, backward = _whitening(queries, generator)

    def mapped(ids: Tensor) -> Tensor:
        return (vectors(ids) - centre) @ forward

    mean_query = (queries @ backward).mean(0)
    reach = torch.cat([_reach(mapped(part), mean_query) for part in classes.split(SPAN)])
    classes = classes[reach.argsort(descending=True)]
    count, dim = math.ceil(LISTS_PER_ROOT * math.sqrt(len(classes))), forward.shape[1]
    sample = mapped(some(classes[: max(count, len(classes) // 2)], POINTS_PER_LIST * count))
    clusters = faiss.Kmeans(dim, count, niter=ROUNDS, spherical=True, min_points_per_centroid=1)
    clusters.train(sample.numpy())
    directions = torch.from_numpy(clusters.centroids)

    sample = sample[:CODE_POINTS]
    nearest = directions[_nearest(sample, directions, [])]
    length = (sample * nearest).sum(1).mean().clamp(min=1e-6)
    coder = faiss.ProductQuantizer(dim, dim // 2, 4)
    coder.cp.min_points_per_centroid = 1
    coder.train((sample - length * nearest).numpy())

    entries = []
    for start in range(0, len(classes), SPAN):
        ids = classes[start : start + SPAN]
        whole, homes = mapped(ids), list[Tensor]()
        rest = whole
        for share in (1, *SPILLED_SHARES):
            if (size := min(len(ids), math.ceil(share * len(classes)) - start)) > 0:
                homes.append(_nearest(rest := rest[:size], directions, homes))
                along = directions[homes[-1]]
                codes = coder.compute_codes((whole[:size] - length * along).numpy())
                entries.append((homes[-1].numpy(), ids[:size].numpy(), codes))
                rest = rest - EXPLAINED * (rest * along).sum(1, keepdim=True) * along
    lists, members, codes = map(np.concatenate, zip(*entries, strict=True))
    order = lists.argsort(kind="stable")
    return {
        "query_map": backward.contiguous().numpy(),
        "centroids": (length * directions).numpy(),
        "codebook": faiss.vector_to_array(coder.centroids).reshape(dim // 2, 16, 2),
        "list_sizes": np.bincount(lists, minlength=count).astype(np.int64),
        "members": members[order],
        "codes": codes[order],
    }


def _whitening(queries: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The maps for classes and for queries. A rotation spreads the bias over all the codes."""
    count, dim = queries.shape
    moments = queries.double().T @ queries.double() / count
    # Few queries say little of the directions that they miss.
    typical, weight = moments.diagonal()[:-1].mean().clamp(min=1e-12), 0.05 + dim / (dim + count)
    moments.diagonal()[:-1] += weight * typical
    values, axes = torch.linalg.eigh(moments)
    even = dim + dim % 2
    random = torch.randn(even, even, generator=generator, dtype=torch.float64)
    rotation, roots = torch.linalg.qr(random)[0][:dim], values.sqrt()
    return (axes * roots @ rotation).float(), (axes / roots @ rotation).float()


def _reach(vectors: Tensor, mean_query: Tensor) -> Tensor:
    means = vectors @ mean_query
    return means + DEVIATIONS * F.relu(vectors.square().sum(1) - means.square()).sqrt()


def _nearest(vectors: Tensor, directions: Tensor, taken: list[Tensor]) -> Tensor:
    """The direction with the largest product, among those that a vector has not `taken`."""
    found = []
    for start in range(0, len(vectors), 256):
        products = vectors[start : start + 256] @ directions.T
        for homes in taken:
            products.scatter_(1, homes[start : start + len(products), None], -torch.inf)
        found.append(products.numpy().argmax(1))  # several times as fast as torch's
    return torch.from_numpy(np.concatenate(found))


class Lists:
    """faiss is filled from checked arrays, so that it never parses a file."""

    def __init__(self, arrays: Arrays, dim: int, num_classes: int) -> None:
        faiss = load_faiss()
        sizes, members, codes = (arrays[name] for name in ("list_sizes", "members", "codes"))
        self.count, even, self._map = len(sizes), dim + dim % 2, arrays["query_map"]
        for name, (dtype, *shape) in {
            "query_map": ("float32", dim, even),
            "centroids": ("float32", self.count, even),
            "codebook": ("float32", even // 2, 16, 2),
            "list_sizes": ("int64", self.count),
            "members": ("int64", sum(sizes.tolist())),
            "codes": ("uint8", len(members), (even + 2) // 4),
        }.items():
            if arrays[name].dtype != dtype or list(arrays[name].shape) != shape:
                raise ValueError(f"its {name} have the wrong shape or type")
        if sizes.min() < 0 or not 0 <= members.min() <= members.max() < num_classes:
            raise ValueError("its lists are out of range")

        centroids = arrays["centroids"]
        rough = faiss.IndexPQFastScan(even, even, 4, faiss.METRIC_INNER_PRODUCT)
        grids = centroids.mean(0)[:, None] + centroids.std(0)[:, None] * GRID
        faiss.copy_array_to_vector(grids.ravel(), rough.pq.centroids)
        rough.is_trained = True
        self._centroids = faiss.IndexRefineFlat(rough)
        self._centroids.k_factor = SPARE_LISTS
        self._centroids.add(centroids)
        shape = [even, self.count, even // 2, 4]
        plain = faiss.IndexIVFPQ(self._centroids, *shape, faiss.METRIC_INNER_PRODUCT)
        faiss.copy_array_to_vector(arrays["codebook"].ravel(), plain.pq.centroids)
        parts = (np.split(each, sizes.cumsum()[:-1]) for each in (members, codes))
        for place, (ids, own_codes) in enumerate(zip(*parts, strict=True)):
            if len(ids):
                pointers = faiss.swig_ptr(ids), faiss.swig_ptr(own_codes)
                plain.invlists.add_entries(place, len(ids), *pointers)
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


@functools.lru_cache(64)
def _visiting(probes: int) -> Any:
    return load_faiss().SearchParametersIVF(nprobe=probes)
