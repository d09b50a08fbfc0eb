"""Train with gensim or fastText's program at `fewmax vectors train`'s defaults.

python -m benchmarks.vectors.peers gensim|PROGRAM TEXT OUT.bin skipgram|cbow DIM THREADS SEED
"""

import functools
import os
import sys


def gensim(text: str, out: str, model: str, dim: int, threads: int, seed: int) -> None:
    from gensim.models import Word2Vec

    options = {"vector_size": dim, "workers": threads, "seed": seed}
    trained = Word2Vec(corpus_file=text, sg=int(model == "skipgram"), **options)
    trained.wv.save_word2vec_format(out, binary=True)


def fasttext(
    program: str, text: str, out: str, model: str, dim: int, threads: int, seed: int
) -> None:
    """Without subwords, which is word2vec and its fastest mode. It keeps its own rate of 0.05."""
    flags = f"-dim {dim} -thread {threads} -seed {seed} -t 0.001 -minn 0 -maxn 0 -bucket 0"
    files = ["-input", text, "-output", out.removesuffix(".bin")]
    os.execvp(program, [program, model, *files, *flags.split()])


if __name__ == "__main__":
    peer, text, out, model, *numbers = sys.argv[1:]
    train = gensim if peer == "gensim" else functools.partial(fasttext, peer)
    train(text, out, model, *map(int, numbers))
