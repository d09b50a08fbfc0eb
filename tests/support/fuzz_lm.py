"""Feed damaged lists and texts to a language model's readers, as `fuzz.py` does.

python tests/support/fuzz_lm.py nbest|references|vocab|user-dict|lm-text SECONDS [SEED]
"""

import functools
import json
import math
import shutil
import sys

import fuzz

from fewmax import lm
from fewmax.lm.corpus import read_corpus
from fewmax.lm.lexicon import Lexicon
from fewmax.lm.reading import Reading
from fewmax.lm.rescoring.lists import read_nbest
from fewmax.lm.rescoring.rescorer import Rescorer
from fewmax.lm.scoring.numpy_scorer import open_scorer
from fewmax.lm.storage.folder import read_description

MODEL = fuzz.SAMPLES / "lm-format-2/lstm"
TEXTS = ["the café is hot", "THE TEA", "", 'the "ca@@ fé" <unk>', "▁the ▁t ea", "我们 喜欢。[a]"]
ROWS = [(n // 2, n % 2 + 1, -1.5 * n, text) for n, text in enumerate(TEXTS)]
MARKS = [b"|||", b"@@ ", "▁".encode(), b",", b";", b'""', b'\\"', b"tensor(", b"1e308", b"-1e308"]


def lines(form, rows=ROWS):
    return "".join(form.format(*row) + "\n" for row in rows)


def espnet_1():
    results = {
        name: {"output": [{"rec_text": text, "score": x} for n, _, x, text in ROWS if n == name]}
        for name in range(3)
    }
    return json.dumps({"utts": results}, indent=1)


LISTS = [
    {"list": lines("{}\t{}\t{}\t{}")},
    {"list": '"id","rank","score","text"\n' + lines('"{}",{},{},"{}"')},
    {"list": lines("{0} ||| {3} |0-1| ||| 0-0 ||| F0= -3 ||| {2}")},
    {"list": espnet_1()},
    {"list/text": lines("{0}-{1} {3}")}
    | dict.fromkeys(["list/acwt", "list/lm_cost"], lines("{}-{} {}")),
    {
        f"list/{rank + 1}best_recog/{name}": lines(form, ROWS[rank::2])
        for rank in (0, 1)
        for name, form in {"text": "{0} {3}", "score": "{0} tensor({2})"}.items()
    },
]
REFERENCES = [lines(form, ROWS[::2]) for form in ("{0} {3}", "{0}\t{3}", '"{0}","{3}"', "{3}")]
WORDS = list(enumerate(["<eps>", "the", "café", "is", "hot", "tea", "我们", "#0", "U.S."]))


def damaged(text, chance):
    content = bytearray(text.encode())
    for _ in range(chance.choice([0, 0, 1, 2])):
        place = chance.randrange(len(content) + 1)
        content[place:place] = chance.choice(MARKS) * chance.choice([1, 1, 2, 3000])
    return fuzz.mutate_and_pack(bytes(content), chance)


@functools.cache
def open_model():
    description = read_description(MODEL)
    tokenizer = description.vocabulary.tokenizer(description.settings.tokenizer)
    return description.vocabulary, tokenizer, open_scorer(MODEL, description, True).score_prefixes


def nbest_case(folder, chance):
    """Each utterance that was read gets one answer, in order."""
    shutil.rmtree(folder := folder / "nbest", ignore_errors=True)
    files = chance.choice(LISTS)
    victim = chance.choice(list(files))
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(damaged(text, chance) if name == victim else text.encode())
    utterances, answers = list(read_nbest(folder / "list", "utf-8", None)), {}
    rescorer = Rescorer(utterances, *open_model(), beam=chance.choice([1, math.inf]))
    assert math.isfinite(rescorer.rescore(chance.choice([None, 0.5]), 0, answers.__setitem__))
    assert list(answers) == [utterance.name for utterance in utterances]


def references_case(folder, chance):
    (folder / "list").write_text(LISTS[0]["list"], "utf-8")
    (folder / "references").write_bytes(damaged(chance.choice(REFERENCES), chance))
    rescorer = Rescorer(read_nbest(folder / "list", "utf-8", None), *open_model())
    report = rescorer.measure(folder / "references", "utf-8", 0.5, None, lambda *_: None)
    assert 0 <= report.oracle <= min(report.before, report.after) < math.inf


def vocab_case(folder, chance):
    form = chance.choice(["{1} {0}", "{1}", "{1},{0}", '"{1}"\t{0}'])
    (folder / "words").write_bytes(damaged(lines(form, WORDS), chance))
    (folder / "text").write_text("the café is hot\nthe tea is hot\n" * 9, "utf-8")
    lexicon = Lexicon.read(folder / "words", None, "utf-8")
    corpus = read_corpus(folder / "text", None, lm.Settings(), lexicon=lexicon)
    assert set(corpus.vocabulary.tokens) == {*lexicon.words, "\n", "<unk>"}


def user_dict_case(folder, chance):
    (folder / "words").write_bytes(damaged("云计算 5 n\n凱特琳 nz\nβ射线\n好用 0\nA·B\n", chance))
    (folder / "text").write_text("凱特琳说云计算好用\n" * 9, "utf-8")
    lexicon = Lexicon.read(None, folder / "words", "utf-8")
    corpus = read_corpus(folder / "text", None, lm.Settings(tokenizer="jieba"), lexicon=lexicon)
    assert "".join(corpus.tokenizer.split("说云计算")) == "说云计算"


def text_case(folder, chance):
    """Training and validation text, with ids or without."""
    has_ids = chance.random() < 0.5
    text = lines("u{} {}" if has_ids else "{1}", enumerate(chance.choices(TEXTS, k=40)))
    for name in ("text", "valid"):
        (folder / name).write_bytes(damaged(text[: chance.randrange(len(text))], chance))
    valid, reading = chance.choice([None, folder / "valid"]), Reading(ids=has_ids)
    corpus = read_corpus(folder / "text", valid, lm.Settings(), reading)
    assert sum(corpus.vocabulary.counts) == len(corpus.train) > 0 < len(corpus.valid)


CASES = {
    "nbest": nbest_case,
    "references": references_case,
    "vocab": vocab_case,
    "user-dict": user_dict_case,
    "lm-text": text_case,
}
fuzz.CASES.update(CASES)

if __name__ == "__main__":
    fuzz.main(*sys.argv[1:])
