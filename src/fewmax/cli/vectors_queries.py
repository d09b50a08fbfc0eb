"""The `fewmax vectors` commands that query a file. Without words, each reads standard input."""

import dataclasses
import json
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fewmax import vectors
from fewmax._errors import InputError
from fewmax.cli.options import Json, UserDict
from fewmax.cli.output import note, printable
from fewmax.cli.vectors_lines import (
    Query,
    all_known,
    exactly,
    fields,
    line_blocks,
    print_answers,
    print_neighbours,
    print_words,
)
from fewmax.text.reader import STANDARD_INPUT

if TYPE_CHECKING:
    from fewmax.vectors.search import Floats

File = Annotated[
    str, Argument(metavar="FILE", help="Vectors: word2vec text or binary, GloVe, or fastText.")
]
Top = Annotated[int, Option(min=1, help="How many words to show.")]
Restrict = Annotated[
    int | None, Option(min=1, help="Answer from this many first words, the most frequent.")
]


@dataclasses.dataclass(kw_only=True)
class Loading:
    """The flags that say how to open FILE."""

    limit: Annotated[int | None, Option(help="Read only this many words of FILE.")] = None
    mmap: Annotated[bool, Option("--mmap", help="Leave a binary file's vectors on disk.")] = False
    encoding: Annotated[str, Option(help="The encoding of the words.")] = "utf-8"

    def load(self, file: str, has_words: object) -> "vectors.Vectors":
        if file == STANDARD_INPUT and not has_words:
            raise InputError("standard input cannot hold both the vectors and the queries")
        return vectors.load(file, **vars(self))


Words = Annotated[
    list[str] | None,
    Argument(metavar="[WORD]...", help="Without any, each line of standard input is a query."),
]


def near(
    file: File,
    words: Words = None,
    top: Top = 10,
    negative: Annotated[
        list[str] | None, Option(metavar="WORD", help="A word to subtract. It may be repeated.")
    ] = None,
    by_vector: Annotated[
        bool, Option("--by-vector", help="Each line of standard input is a vector's numbers.")
    ] = False,
    restrict_vocab: Restrict = None,
    *,
    loading: Loading,
) -> None:
    """Print the words closest to some words, or to a vector, with their cosines.

    The words are added up. On standard input, a line such as `king woman -man` subtracts one too.
    """
    if words and by_vector:
        raise InputError("--by-vector reads standard input, and takes no WORD")
    model, subtracted = loading.load(file, words), negative or []
    if words:
        return print_words(
            model.most_similar(words, subtracted, top, restrict_vocab=restrict_vocab)
        )
    model[subtracted]  # an unknown word is reported once, and not for every line

    def parse(line: str) -> Query:
        if by_vector:
            return [_vector(line, model)], subtracted
        terms = fields(line)
        signed = {term for term in terms if term[0] == "-" and term[1:] and term not in model}
        plus, minus = [t for t in terms if t not in signed], [t[1:] for t in terms if t in signed]
        return all_known(plus, model), all_known(minus, model) + subtracted

    print_neighbours(model, parse, loading.encoding, top, restrict_vocab, is_numbered=by_vector)


def analogy(
    file: File,
    a: Annotated[str | None, Argument(metavar="[A", help="Such as man.")] = None,
    b: Annotated[str | None, Argument(metavar="B", help="Such as king.")] = None,
    c: Annotated[str | None, Argument(metavar="C]", help="Such as woman.")] = None,
    top: Top = 10,
    restrict_vocab: Restrict = None,
    *,
    loading: Loading,
) -> None:
    """A is to B as C is to what? Without words, each line of standard input is a query."""
    if a is not None and (b is None or c is None):
        raise typer.BadParameter("give the three words A B C, or none to read standard input")
    model = loading.load(file, a is not None)
    if a is not None:
        terms: list[Any] = [b, c]
        return print_words(model.most_similar(terms, [a], top, restrict_vocab=restrict_vocab))

    def parse(line: str) -> Query:
        first, *others = all_known(exactly(fields(line), 3), model)
        return others, [first]

    print_neighbours(model, parse, loading.encoding, top, restrict_vocab)


def similarity(file: File, words: Words = None, *, loading: Loading) -> None:
    """Print the cosine of two words."""
    model = loading.load(file, words)
    print_answers(
        model, words, loading.encoding, lambda two: f"{model.similarity(*exactly(two, 2)):.4f}"
    )


def odd_one_out(file: File, words: Words = None, *, loading: Loading) -> None:
    """Print the word that fits the others least."""
    model = loading.load(file, words)
    print_answers(
        model, words, loading.encoding, lambda given: printable(model.doesnt_match(given))
    )


def lookup(file: File, words: Words = None, *, loading: Loading) -> None:
    """Print each word with its vector."""
    model = loading.load(file, words)

    def rows(given: list[str]) -> str:
        pairs = zip(given, model[given], strict=True)
        return "\n".join(f"{printable(word)} {_numbers(row)}" for word, row in pairs)

    print_answers(model, words, loading.encoding, rows)


def embed(
    file: File,
    words: Words = None,
    tokenizer: Annotated[
        str | None, Option(help="If not given, that of training where it is stored, or whitespace.")
    ] = None,
    user_dict: UserDict = None,
    *,
    loading: Loading,
) -> None:
    """Print a sentence's vector: the mean of its words' unit vectors."""
    from fewmax.text.tokenizers import TOKENIZERS, make_tokenizer
    from fewmax.text.user_dict import read_user_dict
    from fewmax.vectors.store import Splitting

    if tokenizer not in (None, *TOKENIZERS):
        raise InputError(f"--tokenizer must be one of {', '.join(TOKENIZERS)}; got {tokenizer!r}")
    model = loading.load(file, words)
    entries = read_user_dict(user_dict, loading.encoding) if user_dict else ()
    if entries or tokenizer not in (None, model.store.splitting.tokenizer):
        name = make_tokenizer(tokenizer or "auto", user_dict=entries).name
        model.store.splitting = Splitting(tokenizer=name, user_dict=entries)
    unmatched = 0
    for block in [[" ".join(words)]] if words else line_blocks(loading.encoding):
        for line in block:
            mean = model.get_mean_vector(line)
            unmatched += bool(line.strip()) and not mean.any()
            print(_numbers(mean))
        sys.stdout.flush()
    if unmatched:
        note(f"fewmax: warning: sentences with no known word, which get zeros: {unmatched:,}")


def evaluate(
    file: File,
    sets: Annotated[
        list[str],
        Argument(
            metavar="SET...", help="Lines of two words and a rating, or of an analogy's four."
        ),
    ],
    sections: Annotated[bool, Option("--sections", help="Show each kind of analogy.")] = False,
    columns: Annotated[
        str | None,
        Option(
            metavar="1,2,4",
            help="The columns of the two words and the rating, or of an analogy's four.",
        ),
    ] = None,
    as_json: Json = False,
    no_subwords: Annotated[
        bool, Option("--no-subwords", help="Leave out the pairs that only subwords cover.")
    ] = False,
    restrict_vocab: Restrict = None,
    *,
    loading: Loading,
) -> None:
    """Score vectors on rated pairs and analogies."""
    if columns is not None and not re.fullmatch(r"( *[0-9]{1,9} *(,|$))+", columns):
        raise InputError(f"--columns takes numbers such as 1,2,4; got {columns!r:.60}")
    numbers = None if columns is None else list(map(int, re.findall("[0-9]+", columns)))
    model = loading.load(file, sets)
    scores = {
        name: model.evaluate(
            name,
            encoding=loading.encoding,
            restrict_vocab=restrict_vocab,
            subwords=not no_subwords,
            columns=numbers,
        )
        for name in sets
    }
    if as_json:
        print(json.dumps({name: dataclasses.asdict(score) for name, score in scores.items()}))
        return
    for name, score in scores.items():
        print(f"{_describe(score)}  {printable(name)}")
        if sections and isinstance(score, vectors.AnalogyEvaluation):
            for section, part in score.sections.items():
                print(f"{_describe(part)}    {printable(section)}")


def _vector(line: str, model: "vectors.Vectors") -> "Floats":
    from fewmax.vectors.terms import as_vector

    try:
        return as_vector([float(field) for field in re.findall(r"[^\s,\[\]]+", line)], model.dim)
    except ValueError:
        raise InputError(f"expected {model.dim} finite numbers; got {line!r:.60}") from None


def _numbers(vector: "Floats") -> str:
    return " ".join(f"{number:.9g}" for number in vector.tolist())


def _describe(score: vectors.PairEvaluation | vectors.AnalogyEvaluation) -> str:
    if isinstance(score, vectors.PairEvaluation):
        figure = "Spearman " + ("-" if score.spearman is None else f"{score.spearman:.3f}")
    else:
        figure = "accuracy " + ("-" if score.accuracy is None else f"{score.accuracy:.1%}")
    coverage = f"{score.covered / score.total:.1%} ({score.covered:,} of {score.total:,})"
    return f"{figure:<16} coverage {coverage:<25}"
