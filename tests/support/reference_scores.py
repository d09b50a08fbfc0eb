"""Score options, smoothing and soft targets in float64, from the whole matrix of scores."""

import math

import torch
from reference import assert_near, example_loss, softplus
from torch.nn import functional as F

from fewmax import Candidates, losses
from fewmax._kernels import backends
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference.scores import ScoreTransform
from fewmax.functional import sampled_loss

OPTIONS = [
    {"scale": 2.5},
    {"softcap": 1.5, "scale": 0.7},
    {"cosine": True, "scale": 8},
    {"margin": 0.3, "scale": 2},
    {"cosine": True, "scale": 8, "angular_margin": 1.2},
    {"label_smoothing": 0.2},
    {
        "cosine": True,
        "scale": 6,
        "softcap": 5,
        "margin": 0.1,
        "angular_margin": 0.4,
        "label_smoothing": 0.1,
    },
]


def names(options):
    return "-".join(options)


def all_scores(hidden, weight, bias, target=None, **options):
    """(N, V). With `target`, (N,), those that the loss sees."""
    hidden, weight = hidden.double(), weight.double()
    if options.get("cosine"):
        hidden, weight = F.normalize(hidden, dim=1), F.normalize(weight, dim=1)
    products = hidden @ weight.T
    if target is not None:
        own = products.gather(1, target[:, None])
        if turn := options.get("angular_margin"):
            angle = own.acos() + turn
            own = torch.where(angle < math.pi, angle.cos(), own - (1 - math.cos(turn)))
        products = products.scatter(1, target[:, None], own - options.get("margin", 0))
    scores = options.get("scale", 1) * products
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    return scores if bias is None else scores + bias.double()


def sampled_losses(loss, hidden, weight, bias, log_z, target, drawn, **options):
    """(N,), for one target each."""
    scores = all_scores(hidden, weight, bias, target.clamp(min=0), **options)
    smoothing, values = options.get("label_smoothing", 0), []
    for n, own in enumerate(target):
        ids, log_q = (each.expand(len(target), -1)[n] for each in (drawn.ids, drawn.log_q.double()))
        kept = torch.ones_like(ids).bool() if drawn.removed is None else ~drawn.removed[n]
        places = torch.arange(len(ids))[kept]
        replaces = None if drawn.replaces is None else places == drawn.replaces[n]
        draw, level = (ids[kept], log_q[kept]), 0 if log_z is None else log_z[n].double()
        given = (scores[n], own.clamp(min=0), *draw, drawn.target_log_q[n].double(), replaces)
        value = example_loss(loss, *given, level)
        if smoothing:
            as_target, as_targets = _terms_of_targets(loss, *given, level)
            uniform = (as_targets / (len(weight) * draw[1].exp())).sum()
            value = value + smoothing * (uniform - as_target)
        values.append(value * (own != -100))
    return torch.stack(values)


def _terms_of_targets(loss, scores, target, ids, log_q, target_log_q, replaces, log_z):
    """The part of the loss that depends on the target: for the real one, and each candidate."""
    if isinstance(loss, losses.NegativeSampling):
        return softplus(-scores[target]), softplus(-scores[ids])
    delta = scores[ids] - log_q
    if isinstance(loss, losses.NCE):
        return softplus(log_z - scores[target] + target_log_q), softplus(log_z - delta)
    plain = losses.SampledSoftmax(remove_hits=loss.remove_hits)
    own = example_loss(plain, scores, target, ids, log_q, target_log_q, replaces, None)
    return own, -delta.log_softmax(0)


def check_against_formula(
    loss, options, per_example, backend, device="cpu", sparse=True, dtype=torch.float32, k=7, d=19
):
    """On a draw with copies of the target, removed candidates, padding and uneven gradients."""
    count, size, is_exact = 9, 12, dtype == torch.float32
    leaves = [torch.randn(count, d), (torch.randn(size, d) / d**0.5).to(dtype), torch.randn(size)]
    leaves.append(torch.randn(count) if isinstance(loss, losses.NCE) else None)
    target, ids = torch.randint(size, (count,)), torch.randint(size, (count, k)[not per_example :])
    target[0], target[3] = ids.flatten()[2], -100
    leaves[0][1] = -leaves[1][target[1]] + 0.05 * torch.randn(d)  # an angle near π
    removed = torch.rand(count, k) < 0.2
    removed[4] = True
    fields = (ids, -torch.rand(ids.shape), -torch.rand(count), torch.randint(k, (count,)), removed)
    upstream = torch.rand(count)

    exact = [None if each is None else each.double().requires_grad_() for each in leaves]
    expected = sampled_losses(loss, *exact, target, Candidates(*fields), **options)
    (expected @ upstream.double()).backward()

    leaves[0][3] = torch.nan
    given = [None if each is None else each.to(device).requires_grad_() for each in leaves]
    drawn = Candidates(*(each.to(device) for each in fields))
    options = {**options, "bias": given[2], "log_z": given[3], "sparse": sparse, "backend": backend}
    found = sampled_loss(
        *given[:2], target.to(device), drawn, loss=loss, reduction="none", **options
    )
    found.backward(upstream.to(device))
    assert_near(found, expected)
    for leaf, truth in zip(given, exact, strict=True):
        if leaf is not None:
            assert leaf.grad.is_sparse == (sparse and len(leaf) == size)
            assert_near(leaf.grad, truth.grad, 2e-5 if is_exact or leaf is not given[1] else 2**-7)


def check_pairs(options, backend, device="cpu", sparse=True, dtype=torch.float32, width=37, d=19):
    """With gradients, and then without them and with padding."""
    count, size = 5, 50
    leaves = [torch.randn(count, d), (torch.randn(size, d) / d**0.5).to(dtype), torch.randn(size)]
    ids, upstream = torch.randint(size, (count, width)), torch.randn(count, width)
    exact = [each.double().requires_grad_() for each in leaves]
    expected = all_scores(*exact, **options).gather(1, ids)
    expected.backward(upstream.double())

    given = [each.to(device).requires_grad_() for each in leaves]
    fields = {name: options[name] for name in vars(ScoreTransform()) if name in options}
    transform = ScoreTransform(**fields) if fields else None
    problem = Factors(
        hidden=given[0], weight=given[1], bias=given[2], sparse=sparse, transform=transform
    )
    kernels = backends.select(given[0], backend)
    found = kernels.paired_scores(problem, ids.to(device))
    found.backward(upstream.to(device))
    assert_near(found, expected)
    for leaf, truth in zip(given, exact, strict=True):
        assert_near(leaf.grad, truth.grad, 2e-5 if leaf.dtype == torch.float32 else 2**-6)
    assert given[1].grad.is_sparse == given[2].grad.is_sparse == sparse

    padding = torch.rand(ids.shape) < 0.3
    with torch.no_grad():
        found = kernels.paired_scores(problem, ids.masked_fill(padding, -7).to(device)).cpu()
    assert torch.equal(found == -torch.inf, padding)
    assert_near(found[~padding], expected[~padding])
