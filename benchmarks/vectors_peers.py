"""Train with gensim or fastText at `fewmax vectors train`'s defaults, and save word2vec binary.

python benchmarks/vectors_peers.py gensim|fastText TEXT OUT skipgram|cbow DIM THREADS SEED
"""

import sys
from pathlib import Path


def gensim(text: str, out: str, model: str, dim: int, threads: int, seed: int) -> None:
    from gensim.models import Word2Vec

    options = {"vector_size": dim, "workers": threads, "seed": seed}
    trained = Word2Vec(corpus_file=text, sg=int(model == "skipgram"), **options)
    trained.wv.save_word2vec_format(out, binary=True)


def fasttext(text: str, out: str, model: str, dim: int, threads: int, seed: int) -> None:
    """Without subwords, which is word2vec and its fastest mode. It keeps its own rate of 0.05.

    Its Python interface takes no seed, but its threads make every run differ.
    """
    from fasttext import train_unsupervised

    options = {"dim": dim, "thread": threads, "verbose": 0}
    trained = train_unsupervised(text, model=model, t=1e-3, minn=0, maxn=0, bucket=0, **options)
    rows = zip(trained.words, trained.get_input_matrix(), strict=True)
    with Path(out).open("wb") as file:
        file.write(f"{len(trained.words)} {dim}\n".encode())
        file.writelines(word.encode() + b" " + row.tobytes() + b"\n" for word, row in rows)


if __name__ == "__main__":
    peer, text, out, model, *numbers = sys.argv[1:]
    {"gensim": gensim, "fastText": fasttext}[peer](text, out, model, *map(int, numbers))
