"""Feed damaged question sets, word lists and odd vector files to their parsers, as `fuzz.py` does.

python tests/support/fuzz_tables.py SECONDS [SEED]
"""

import io
import sys
import zipfile

import fuzz
import table_layouts
import torch

from fewmax import InputError, tf_compat, vectors
from fewmax.text.user_dict import Segmenter, read_user_dict
from fewmax.vectors.store import Splitting

MODEL = vectors.Vectors(["cat", "dog", "sky", "man", "king", "woman", "queen"], torch.eye(7) + 1)
QUESTIONS = [table_layouts.pairs_as(*each) for each in table_layouts.PAIR_LAYOUTS.values()]
QUESTIONS += [table_layouts.analogies_as(*each) for each in table_layouts.ANALOGY_LAYOUTS.values()]
DICTIONARIES = ["云计算 5 n\n哈利·波特\nβ受体 0\nC++ 3\n", '"word","freq"\n"云计算",5.0\n"a/b",\n']


def questions_case(folder, chance):
    (path := folder / "set").write_bytes(fuzz.mutate(chance.choice(QUESTIONS).encode(), chance))
    assert MODEL.evaluate(path).total > 0


def vocab_case(folder, chance):
    content = fuzz.mutate(chance.choice(table_layouts.VOCAB_FILES).encode(), chance)
    (path := folder / "vocab").write_bytes(content)
    tf_compat.candidate_samplers._fixed.cache_clear()  # two writes may share a time stamp
    try:
        tf_compat.fixed_unigram_candidate_sampler(torch.tensor([[0]]), 1, 1, False, 3, path)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        raise InputError(str(error)) from None


def phrases_case(folder, chance):
    """Binary rows whose words hold spaces, at times in a zip archive."""
    end, rows = (
        chance.choice([b"", b"\n"]),
        zip([b"a", b" ", b"new york", b"\n"], MODEL.matrix, strict=False),
    )
    content = b"4 7\n" + b"".join(word + b" " + row.tobytes() + end for word, row in rows)
    if chance.random() < 0.3:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo("words"), content, chance.choice([0, 8, 12]))
        content = file.getvalue()
    (path := folder / "vectors").write_bytes(fuzz.mutate(content, chance))
    assert len(vectors.load(path)) <= 4


def dictionary_case(folder, chance):
    """A user's words, which must survive being stored beside vectors, and then split a text."""
    content = fuzz.mutate(chance.choice(DICTIONARIES).encode(), chance)
    (path := folder / "words").write_bytes(content)
    model = vectors.Vectors(["云计算"], [[1]])
    entries = read_user_dict(path)
    model.store.splitting = Splitting(tokenizer="jieba", user_dict=entries)
    vectors.save(model, folder / "out", overwrite=True)
    assert vectors.load(folder / "out").store.splitting.user_dict == entries
    if chance.random() < 0.02:  # a segmenter takes a while to make
        text = "哈利·波特和".join(word for word, _ in entries)
        assert "".join(Segmenter(entries).cut(text).split()) == text
    (path := folder / "out.tokenizer.json").write_bytes(fuzz.mutate(path.read_bytes(), chance))
    try:
        vectors.load(folder / "out")
    finally:
        path.unlink()


def tables_case(folder, chance):
    cases = [questions_case, questions_case, vocab_case, phrases_case, dictionary_case]
    chance.choice(cases)(folder, chance)


if __name__ == "__main__":
    fuzz.CASES["tables"] = tables_case
    fuzz.main("tables", *sys.argv[1:])
