"""The `fewmax vectors` commands that query a file. Without words, each reads standard input."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from fewmax import vectors
from fewmax._errors import InputError
from fewmax.cli.options import Json, UserDict
from fewmax.cli.output import note, printable
from fewmax.text.reader import STANDARD_INPUT, read_documents, split_lines

if TYPE_CHECKING:
    from fewmax.vectors.ngrams import Floats

Parsed = TypeVar("Parsed")
Query = tuple[list[Any], list[str]]  # the positive terms, and the negative ones

File = Annotated[
    str, Argument(metavar="FILE", help="Vectors: word2vec text or binary, GloVe, or fastText.")
]
Top = Annotated[int, Option(min=1, help="How many words to show.")]
Limit = Annotated[int | None, Option(help="Read only this many words of FILE.")]
Restrict = Annotated[
    int | None, Option(min=1, help="Answer from this many first words, the most frequent.")
]
Mapped = Annotated[bool, Option("--mmap", help="Leave a binary file's vectors on disk.")]
WordEncoding = Annotated[str, Option(help="The encoding of the words.")]


def _words(help: str, metavar: str = "[WORD]...") -> Any:
    return Argument(metavar=metavar, help=help, show_default=False)


def near(
    file: File,
    words: Annotated[
        list[str] | None,
        _words("The words to add up. Without any, each line of standard input: king woman -man."),
    ] = None,
    top: Top = 10,
    negative: Annotated[
        list[str] | None, Option(metavar="WORD", help="A word to subtract. It may be repeated.")
    ] = None,
    by_vector: Annotated[
        bool, Option("--by-vector", help="Each line of standard input is a vector's numbers.")
    ] = False,
    restrict_vocab: Restrict = None,
    limit: Limit = None,
    mmap: Mapped = False,
    encoding: WordEncoding = "utf-8",
) -> None:
    """Print the words closest to some words, or to a vector, with their cosines."""
    if words and by_vector:
        raise InputError("--by-vector reads standard input, and takes no WORD")
    model, taken = _load(file, words, limit, encoding, mmap), negative or []
    if words:
        return _print_words(model.most_similar(words, taken, top, restrict_vocab=restrict_vocab))
    model[taken]  # an unknown one would fail every line

    def parse(line: str) -> Query:
        if by_vector:
            return [_vector(line, model)], taken
        terms = _fields(line)
        minus = [term for term in terms if term[0] == "-" and term[1:] and term not in model]
        plus = [term for term in terms if term not in minus]
        return _known(plus, model), _known([term[1:] for term in minus], model) + taken

    _print_neighbours(model, parse, encoding, top, restrict_vocab, is_numbered=by_vector)


def analogy(
    file: File,
    a: Annotated[
        str | None, _words("Such as man. Without words, each line of standard input.", "[A")
    ] = None,
    b: Annotated[str | None, _words("Such as king.", "B")] = None,
    c: Annotated[str | None, _words("Such as woman.", "C]")] = None,
    top: Top = 10,
    restrict_vocab: Restrict = None,
    limit: Limit = None,
    mmap: Mapped = False,
    encoding: WordEncoding = "utf-8",
) -> None:
    """A is to B as C is to what?"""
    if a is not None and (b is None or c is None):
        raise typer.BadParameter("give the three words A B C, or none to read standard input")
    model = _load(file, a is not None, limit, encoding, mmap)
    if a is not None:
        terms: list[Any] = [b, c]
        return _print_words(model.most_similar(terms, [a], top, restrict_vocab=restrict_vocab))

    def parse(line: str) -> Query:
        first, *others = _known(_counted(_fields(line), 3), model)
        return others, [first]

    _print_neighbours(model, parse, encoding, top, restrict_vocab)


def similarity(
    file: File,
    words: Annotated[
        list[str] | None, _words("Two words. Without any, each line of standard input.")
    ] = None,
    limit: Limit = None,
    mmap: Mapped = False,
    encoding: WordEncoding = "utf-8",
) -> None:
    """Print the cosine of two words."""
    model = _load(file, words, limit, encoding, mmap)
    _print_answers(model, words, encoding, lambda two: f"{model.similarity(*_counted(two, 2)):.4f}")


def odd_one_out(
    file: File,
    words: Annotated[
        list[str] | None, _words("The words. Without any, each line of standard input.")
    ] = None,
    limit: Limit = None,
    mmap: Mapped = False,
    encoding: WordEncoding = "utf-8",
) -> None:
    """Print the word that fits the others least."""
    model = _load(file, words, limit, encoding, mmap)
    _print_answers(model, words, encoding, lambda given: printable(model.doesnt_match(given)))


def lookup(
    file: File,
    words: Annotated[
        list[str] | None, _words("The words. Without any, those of standard input.")
    ] = None,
    limit: Limit = None,
    mmap: Mapped = False,
    encoding: WordEncoding = "utf-8",
) -> None:
    """Print each word with its vector."""
    model = _load(file, words, limit, encoding, mmap)

    def rows(given: list[str]) -> str:
        pairs = zip(given, model[given], strict=True)
        return "\n".join(f"{printable(word)} {_numbers(row)}" for word, row in pairs)

    _print_answers(model, words, encoding, rows)


def embed(
    file: File,
    words: Annotated[
        list[str] | None, _words("A sentence. Without one, each line of standard input.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="As in training. If not given, whitespace or the stored one.")
    ] = None,
    user_dict: UserDict = None,
    limit: Limit = None,
    mmap: Mapped = False,
    encoding: WordEncoding = "utf-8",
) -> None:
    """Print a sentence's vector: the mean of its words' unit vectors."""
    from fewmax.text.tokenizers import TOKENIZERS, make_tokenizer
    from fewmax.text.user_dict import read_user_dict

    if tokenizer not in (None, *TOKENIZERS):
        raise InputError(f"--tokenizer must be one of {', '.join(TOKENIZERS)}; got {tokenizer!r}")
    model = _load(file, words, limit, encoding, mmap)
    entries = read_user_dict(user_dict, encoding) if user_dict else ()
    if tokenizer in (None, "jieba"):
        entries = entries or model._user_dict
    splitter = make_tokenizer(
        tokenizer or ("jieba" if entries else "whitespace"), user_dict=entries
    )
    unmatched = 0
    for block in [[" ".join(words)]] if words else _blocks(encoding):
        for line in block:
            mean = model.get_mean_vector([word for word in splitter.split(line) if word != " "])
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
    as_json: Json = False,
    no_subwords: Annotated[
        bool, Option("--no-subwords", help="Leave out the pairs that only subwords cover.")
    ] = False,
    restrict_vocab: Restrict = None,
    limit: Limit = None,
    mmap: Mapped = False,
    encoding: WordEncoding = "utf-8",
) -> None:
    """Score vectors on rated pairs and analogies."""
    model = vectors.load(file, limit=limit, encoding=encoding, mmap=mmap)
    scores = {
        name: model.evaluate(
            name, encoding=encoding, restrict_vocab=restrict_vocab, subwords=not no_subwords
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


COMMANDS: dict[str, Callable[..., None]] = {
    "near": near,
    "analogy": analogy,
    "similarity": similarity,
    "odd-one-out": odd_one_out,
    "lookup": lookup,
    "embed": embed,
    "eval": evaluate,
}


def _load(
    file: str, has_words: object, limit: int | None, encoding: str, mmap: bool
) -> "vectors.Vectors":
    if file == STANDARD_INPUT and not has_words:
        raise InputError("standard input cannot hold both the vectors and the queries")
    return vectors.load(file, limit=limit, encoding=encoding, mmap=mmap)


def _blocks(encoding: str) -> Iterator[list[str]]:
    """Lines as they arrive: one at a time from a person, and thousands from a file."""
    for name, blocks in read_documents(STANDARD_INPUT, encoding):
        yield from split_lines(blocks, name)


def _parsed(
    parse: Callable[[str], Parsed], encoding: str
) -> Iterator[list[tuple[int, str, Parsed | None]]]:
    """A blank or bad line gives None. A bad one is reported, and fails the command at the end."""
    number, has_failed = 0, False
    for lines in _blocks(encoding):
        block = []
        for line in lines:
            number, parsed = number + 1, None
            try:
                parsed = parse(line) if _fields(line) else None
            except InputError as error:
                note(f"fewmax: line {number:,}: {printable(str(error))}")
                has_failed = True
            block.append((number, line, parsed))
        yield block
        sys.stdout.flush()
    if has_failed:
        raise typer.Exit(1)


def _print_answers(
    model: "vectors.Vectors",
    words: list[str] | None,
    encoding: str,
    answer: Callable[[list[str]], str],
) -> None:
    """A line without an answer gets an empty one, so that the rest stay aligned."""
    if words:
        return print(answer(words))
    for block in _parsed(lambda line: answer(_known(_fields(line), model)), encoding):
        print(*(text or "" for _, _, text in block), sep="\n")


def _print_neighbours(
    model: "vectors.Vectors",
    parse: Callable[[str], Query],
    encoding: str,
    top: int,
    restrict_vocab: int | None,
    is_numbered: bool = False,
) -> None:
    for block in _parsed(parse, encoding):
        good = [(number, line, query) for number, line, query in block if query]
        positive, negative = ([query[side] for _, _, query in good] for side in (0, 1))
        found = model.most_similar_batch(
            positive, negative, topn=top, restrict_vocab=restrict_vocab
        )
        for (number, line, _), words in zip(good, found, strict=True):
            _print_words(
                words, f"{number if is_numbered else printable(' '.join(_fields(line)))}\t"
            )


def _fields(line: str) -> list[str]:
    return re.findall("[^ \t]+", line)  # any other space may be a part of a word


def _counted(words: list[str], count: int) -> list[str]:
    if len(words) != count:
        raise InputError(f"expected {count} words; got {len(words)}")
    return words


def _known(words: list[str], model: "vectors.Vectors") -> list[str]:
    """The model's own error seeks close spellings, which takes too long for many lines."""
    for word in () if model.ngrams else words:
        if word not in model:
            raise InputError(f"{word!r:.80} is not among the {len(model):,} words")
    return words


def _vector(line: str, model: "vectors.Vectors") -> "Floats":
    try:
        return model._checked([float(field) for field in re.findall(r"[^\s,\[\]]+", line)])
    except ValueError:
        raise InputError(f"expected {model.dim} finite numbers; got {line!r:.60}") from None


def _numbers(vector: "Floats") -> str:
    return " ".join(f"{number:.9g}" for number in vector.tolist())


def _print_words(words: Iterable[tuple[str, float]], start: str = "") -> None:
    for word, cosine in words:
        print(f"{start}{cosine:.4f}\t{printable(word)}")


def _describe(score: vectors.PairEvaluation | vectors.AnalogyEvaluation) -> str:
    if isinstance(score, vectors.PairEvaluation):
        figure = "Spearman " + ("-" if score.spearman is None else f"{score.spearman:.3f}")
    else:
        figure = "accuracy " + ("-" if score.accuracy is None else f"{score.accuracy:.1%}")
    coverage = f"{score.covered / score.total:.1%} ({score.covered:,} of {score.total:,})"
    return f"{figure:<16} coverage {coverage:<25}"
