"""The example's SASRec on Amazon Beauty as BERT4Rec prepared it, with 54,542 items.

OMP_NUM_THREADS=1 python -m benchmarks.recommenders.beauty sequences.txt
"""

from benchmarks.recommenders.protocol import Figures, new_parser, report
from examples import sasrec


def main() -> None:
    options = new_parser(__doc__, epochs=20).parse_args()
    users = sasrec.read_users(options.data)
    tested = [items[:-1] for items in users] if options.validate else users

    def run() -> Figures:
        model, seconds = sasrec.train(users, "default", options.epochs)
        return {"NDCG@10": sasrec.ndcg_at_10(model, tested), "seconds": seconds}

    report(run, options.seeds)


if __name__ == "__main__":
    main()
