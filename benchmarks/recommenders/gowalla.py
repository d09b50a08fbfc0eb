"""Matrix factorisation of Gowalla's check-ins, as the PSL paper split them.

OMP_NUM_THREADS=1 python -m benchmarks.recommenders.gowalla FOLDER [--als]

The folder has train.txt and test.txt, with `user item item …` on each line. As in the
paper's code, a tenth of each user's training items is the validation. The model never sees those,
and they stay among the candidates in the test.
"""

import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fewmax
from benchmarks.recommenders.protocol import Figures, new_parser, read_split, report, set_rate

DIM, K, PADDING = 64, 20, -100
SCALE, RATE, WEIGHT_DECAY, BATCH, LIST_LENGTH, NUM_EXCLUDED = 8.5, 0.02, 0.1, 1024, 16, 64
USER_EXPONENT = -0.4  # the metrics count each user once, so a busy user's check-ins weigh less
BIAS_FACTOR = 0.8  # popularity counts a little less in ranking than in training


def read_pairs(folder: Path, name: str) -> Tensor:
    lines = read_split(folder, name)
    return torch.tensor([(int(user), int(item)) for user, *items in lines for item in items])


def shuffle_by_user(pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs by user, the random place of each among its user's, and each user's count."""
    pairs = pairs[torch.randperm(len(pairs))]
    pairs = pairs[pairs[:, 0].argsort(stable=True)]
    sizes = pairs[:, 0].bincount()
    return pairs, torch.arange(len(pairs)) - (sizes.cumsum(0) - sizes)[pairs[:, 0]], sizes


def random_lists(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Each user's items, dealt at random into padded lists, and the user of each list."""
    pairs, places, sizes = shuffle_by_user(pairs)
    (users, items), num_lists = pairs.T, (sizes + LIST_LENGTH - 1) // LIST_LENGTH
    rows = (num_lists.cumsum(0) - num_lists)[users] + places % num_lists[users]
    lists = torch.full((int(num_lists.sum()), LIST_LENGTH), PADDING)
    lists[rows, places // num_lists[users]] = items
    return lists, torch.repeat_interleave(num_lists)


def factorise(pairs: Tensor, shape: list[int], epochs: int) -> tuple[Tensor, fewmax.Head]:
    """An example is a user with a list of targets, which share one scan of the items."""
    users = nn.Embedding(shape[0], DIM, sparse=True)
    head = fewmax.Head(DIM, shape[1], cosine=True, scale=SCALE, sparse=True)
    for table in (users, head):
        nn.init.normal_(table.weight, std=0.1)
    optimizer = fewmax.optim.AdamW(
        [users.weight, *head.parameters()], RATE, weight_decay=WEIGHT_DECAY
    )
    pairs, _, sizes = shuffle_by_user(pairs)
    histories = pad_sequence(pairs[:, 1].split(sizes.tolist()), True, PADDING)[:, :NUM_EXCLUDED]
    for epoch in range(epochs):
        lists, owners = random_lists(pairs)
        batches = torch.randperm(len(lists)).split(BATCH)
        for step, batch in enumerate(batches):
            set_rate(optimizer, (epoch + step / len(batches)) / epochs)
            user, target = owners[batch], lists[batch]
            weights = (target != PADDING).sum(1) * sizes[user] ** USER_EXPONENT
            optimizer.zero_grad()
            head(users(user), target, weights=weights, exclude=histories[user]).backward()
            optimizer.step()
    head.bias.detach().mul_(BIAS_FACTOR)
    return users.weight, head


def als(pairs: Tensor, shape: list[int], alpha: float, decay: float) -> tuple[Tensor, fewmax.Head]:
    """implicit's factors, in a head so that both models are ranked by the same code."""
    from implicit.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix

    matrix = csr_matrix((torch.ones(len(pairs)).numpy(), tuple(pairs.T.numpy())), shape)
    model = AlternatingLeastSquares(
        DIM, decay, alpha, num_threads=torch.get_num_threads(), random_state=torch.initial_seed()
    )
    model.fit(matrix, show_progress=False)
    items = nn.Embedding.from_pretrained(torch.from_numpy(model.item_factors))
    return torch.from_numpy(model.user_factors), fewmax.Head.from_embedding(items)


@torch.no_grad()
def evaluate(users: Tensor, head: fewmax.Head, known: Tensor, held_out: Tensor) -> Figures:
    shape = (len(users), head.num_classes)
    seen = torch.sparse_coo_tensor(known.T, torch.ones(len(known)), shape, check_invariants=True)
    _, best = head.topk(users, K, exclude=seen.to_sparse_csr())
    pair_ids = torch.arange(len(users))[:, None] * shape[1] + best
    is_hit = torch.isin(pair_ids, held_out[:, 0] * shape[1] + held_out[:, 1])
    sizes = held_out[:, 0].bincount(minlength=len(users)).clamp(min=1)
    gains = 1 / torch.arange(2, K + 2).log2()
    ndcg = (is_hit * gains).sum(1) / gains.cumsum(0)[sizes.clamp(max=K) - 1]
    return {f"recall@{K}": float((is_hit.sum(1) / sizes).mean()), f"NDCG@{K}": float(ndcg.mean())}


def main() -> None:
    parser = new_parser(__doc__, epochs=80)
    parser.add_argument("--als", action="store_true", help="run implicit's ALS, and not fewmax")
    parser.add_argument("--alpha", type=float, default=30, help="ALS's weight of a check-in")
    parser.add_argument("--regularization", type=float, default=30, help="of ALS")
    options = parser.parse_args()
    pairs, test = read_pairs(options.data, "train"), read_pairs(options.data, "test")
    shape = (torch.cat([pairs, test]).amax(0) + 1).tolist()
    torch.manual_seed(0)
    pairs, places, sizes = shuffle_by_user(pairs)
    is_trained = places >= (sizes // 10).clamp(min=1)[pairs[:, 0]]
    training, validation = pairs[is_trained], pairs[~is_trained]

    def run() -> Figures:
        start = time.process_time()
        if options.als:
            model = als(training, shape, options.alpha, options.regularization)
        else:
            model = factorise(training, shape, options.epochs)
        seconds = {"seconds": time.process_time() - start}
        return evaluate(*model, training, validation if options.validate else test) | seconds

    report(run, options.seeds)


if __name__ == "__main__":
    main()
