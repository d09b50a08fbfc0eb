"""Read n-best lists, an utterance at a time. A score is a log-probability: higher is better."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise, starmap, zip_longest
from operator import attrgetter
from pathlib import Path

from fewmax._app.delimited import split_fields
from fewmax._errors import InputError, option
from fewmax._io.archive import MALFORMED
from fewmax.text.reader import STANDARD_INPUT, Source, name_of, read_lines
from fewmax.text.sources import parse_json

ACOUSTIC_SCALE = 0.1
UTTERANCES_TO_CHECK = 100
# The names in Kaldi's rescoring scripts, and those after nbest-to-linear's arguments.
KALDI_FILES = (("words_text", "text"), ("acwt", "ac_cost"), ("lmwt.withlm", "lm_cost"))
_KALDI_NAMES = ", ".join(" or ".join(names) for names in KALDI_FILES)
FORMS = (
    "an n-best list has lines of `utterance, rank, score, text` with tabs between, or Moses's "
    "`number ||| text ||| features ||| score`; or it is the folder that Kaldi or ESPnet wrote"
)
_SORT = "an utterance's lines must follow one another, as after `sort -s -k1,1`"
_TITLES = ("utt(erance)?(_?id)?|id", "rank", "score", "text|hyp(othesis)?")
_MOSES_LINE = re.compile(r"\s*+[0-9]++\s*+\|\|\|.*\|\|\|")
_NUMBER = re.compile(r"\s*+[-+]?[0-9.]++(?:[eE][-+]?[0-9]++)?\s*+")
_KALDI_KEY = re.compile(r"(\S+)-([0-9]{1,9})")
_PHRASE_SPAN = re.compile(r"(?<!\S)\|[0-9]+-[0-9]+\|(?!\S)")  # from Moses's -report-segmentation
_TENSOR = re.compile(r"tensor\(([^,)]*+).*\)\s*+")  # ESPnet prints its score with `str`


@dataclass(kw_only=True)
class Utterance:
    """An utterance's hypotheses, in the order of their ranks."""

    name: str
    texts: list[str]
    scores: list[float]


@dataclass(kw_only=True, slots=True)
class _Line:
    file: str
    number: int
    text: str

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.file}, line {self.number:,}: {problem}; got {self.text!r:.80}")

    def parse(self, field: str, what: str) -> float:
        try:
            if math.isfinite(value := float(field)):
                return value
        except ValueError:
            pass
        raise self.error(f"the {what} {field.strip()!r:.30} is not a finite number")

    def key_and_rest(self) -> tuple[str, str]:
        key, *rest = self.text.split(maxsplit=1)
        return key, "".join(rest)


@dataclass(kw_only=True, slots=True)
class _Hypothesis:
    name: str  # of its utterance
    rank: int
    score: float
    text: str
    line: _Line


def read_nbest(source: Source, encoding: str, acoustic_scale: float | None) -> Iterator[Utterance]:
    """The utterances of a list in any form. `acoustic_scale` is for Kaldi's."""
    path = Path(source)
    folder = path.parent if path.name in KALDI_FILES[0] and path.is_file() else path
    if source != STANDARD_INPUT and (archives := _kaldi_folders(folder)):
        scale = ACOUSTIC_SCALE if acoustic_scale is None else acoustic_scale
        return _group(chain.from_iterable(_kaldi(job, encoding, scale) for job in archives))
    if acoustic_scale is not None:
        raise InputError(f"{option('acoustic_scale')} is for Kaldi's lists, and {source} is none")
    if source == STANDARD_INPUT or not path.is_dir():
        return _read_file(source, encoding)
    if jobs := _espnet_folders(path):
        return _group(chain.from_iterable(_espnet(job, encoding) for job in jobs))
    raise InputError(f"{source} has neither ESPnet's 1best_recog nor Kaldi's {_KALDI_NAMES}")


def is_nbest_folder(path: Path) -> bool:
    return bool(_kaldi_folders(path) or _espnet_folders(path))


def table_row(line: str, separator: str, is_quoted: bool) -> list[str]:
    """A line's fields. Quotes that CSV would not need are text, unless the table `is_quoted`."""
    if is_quoted:
        line = re.sub(r'\\"(?=.)', '""', line)  # R's escape
    elif '"' not in line or not re.search('""|[,;]', line):
        return line.split(separator)
    return split_fields(line, separator) or [""]


def _lines(source: Source, encoding: str) -> Iterator[_Line]:
    name, numbered = name_of(source), enumerate(read_lines(source, encoding), 1)
    return (_Line(file=name, number=number, text=text) for number, text in numbered if text.strip())


def _read_file(source: Source, encoding: str) -> Iterator[Utterance]:
    lines = _lines(source, encoding)
    if (first := next(lines, None)) is None:
        raise InputError(f"{name_of(source)} is empty")
    if _MOSES_LINE.match(first.text):
        return _group(_moses(chain([first], lines)))
    if first.text.lstrip().startswith("{"):
        return _espnet_json(chain([first], lines), first.file)
    if "\t" not in first.text and _KALDI_KEY.fullmatch(first.key_and_rest()[0]):
        raise first.error("these hypotheses have no scores; give Kaldi's or ESPnet's whole folder")
    separator = next((x for x in "\t;," if first.text.split(x, 2)[2:]), "\t")
    is_quoted = first.text.startswith('"') or f'{separator}"' in first.text
    rows = ((table_row(x.text, separator, is_quoted), x) for x in chain([first], lines))
    filled = ((row, line) for row, line in rows if any(map(str.strip, row)))
    titles = table_row(first.text, separator, is_quoted)
    if len(titles) >= 4 and not re.search("[0-9]", titles[1] + titles[2]):
        columns, padding = _columns(titles, first), [""] * len(titles)
        next(filled)
        filled = (
            ([*map([*row, *padding].__getitem__, columns), *row[len(titles) :]], line)
            for row, line in filled
        )
    return _refusing_costs(_group(starmap(_table, filled)), first.file)


def _columns(titles: list[str], line: _Line) -> list[int]:
    """Where the utterance, the rank, the score and the text are."""
    found = [
        [place for place, title in enumerate(titles) if re.fullmatch(name, title.strip().lower())]
        for name in _TITLES
    ]
    if all(len(places) == 1 for places in found):
        return [places[0] for places in found]
    if len(titles) > 4 or "score" not in titles[2].lower():
        raise line.error("the columns must have the titles utterance, rank, score and text")
    return [0, 1, 2, 3]


def _table(row: list[str], line: _Line) -> _Hypothesis:
    name, *fields = row
    if len(fields) < 2 or not name.strip():
        raise line.error(FORMS)
    if not (rank := fields[0].strip()).isdecimal() or len(rank) > 9:
        raise line.error(f"the rank {rank!r:.30} is not a whole number")
    if len(texts := list(filter(str.strip, fields[2:]))) > 1:
        raise line.error("there are more than the four fields utterance, rank, score and text")
    score, text = line.parse(fields[1], "score"), "".join(texts)
    return _Hypothesis(name=name.strip(), rank=int(rank), score=score, text=text, line=line)


def _refusing_costs(utterances: Iterator[Utterance], name: str) -> Iterator[Utterance]:
    opening = list(islice(utterances, UTTERANCES_TO_CHECK))
    never_fall = all(x.scores == sorted(x.scores) for x in opening)
    if never_fall and any(x.scores[0] < x.scores[-1] for x in opening):
        raise InputError(
            f"in {name} the numbers rise with the rank, as costs do; "
            "a higher score must be better, so change their signs"
        )
    return chain(opening, utterances)


def _moses(lines: Iterable[_Line]) -> Iterator[_Hypothesis]:
    """The total is the first lone number after the features. Alignments go on either side."""
    last, rank = -1, 0
    for line in lines:
        fields = line.text.split("|||")
        if len(fields) < 4 or not (name := fields[0].strip()).isdecimal() or len(name) > 18:
            raise line.error("expected `number ||| text ||| features ||| score`")
        if int(name) < last:
            raise line.error(f"the sentences must be in order, and this follows number {last}")
        last, rank = int(name), rank + 1 if int(name) == last else 1
        score = line.parse(next(filter(_NUMBER.fullmatch, fields[3:]), fields[-1]), "score")
        text = _PHRASE_SPAN.sub("", fields[1])
        yield _Hypothesis(name=name, rank=rank, score=score, text=text, line=line)


def _group(hypotheses: Iterable[_Hypothesis]) -> Iterator[Utterance]:
    seen = set()
    for name, group in groupby(hypotheses, attrgetter("name")):
        ranked = sorted(group, key=attrgetter("rank"))
        if ranked[0].rank > 1:
            raise ranked[0].line.error(f"{name!r:.60} has no rank 1 here; {_SORT}")
        if name in seen:
            raise ranked[0].line.error(f"the list has {name!r:.60} in two places; {_SORT}")
        seen.add(name)
        for first, second in pairwise(ranked):
            if first.rank == second.rank:
                raise second.line.error(f"{name!r:.60} has rank {second.rank} twice")
        yield Utterance(name=name, texts=[x.text for x in ranked], scores=[x.score for x in ranked])


def _by_number(folders: Iterable[Path]) -> list[Path]:
    return sorted(folders, key=lambda folder: (len(folder.name), folder.name))


def _kaldi_files(folder: Path) -> list[Path]:
    """Its three archives, or nothing if one is missing."""
    found = [[folder / x for x in names if (folder / x).is_file()] for names in KALDI_FILES]
    return [paths[0] for paths in found] if all(found) else []


def _kaldi_folders(folder: Path) -> list[Path]:
    """The folder itself, or one for each of its jobs."""
    if _kaldi_files(folder):
        return [folder]
    return _by_number(filter(Path.is_dir, folder.glob("archives.[0-9]*")))


def _kaldi(folder: Path, encoding: str, acoustic_scale: float) -> Iterator[_Hypothesis]:
    """nbest-to-linear's archives. A key is `utterance-rank`, and both numbers are costs."""
    if not (paths := _kaldi_files(folder)):
        raise InputError(f"{folder} lacks one of {_KALDI_NAMES}")
    for lines in zip_longest(*(_lines(path, encoding) for path in paths)):
        if None in lines:
            present = next(line for line in lines if line)
            raise present.error(f"{paths[lines.index(None)]} ends before this line")
        key, text = lines[0].key_and_rest()
        if not (found := _KALDI_KEY.fullmatch(key)):
            raise lines[0].error("expected `utterance-rank words`")
        costs = []
        for line in lines[1:]:
            other, cost = line.key_and_rest()
            if other != key:
                raise line.error(f"expected {key!r:.60}, as in {paths[0].name}")
            costs.append(line.parse(cost, "cost"))
        score = -(acoustic_scale * costs[0] + costs[1])
        yield _Hypothesis(name=found[1], rank=int(found[2]), score=score, text=text, line=lines[0])


def _espnet_folders(folder: Path) -> list[Path]:
    """The folders that have `1best_recog`: this one, or one for each of its jobs."""
    for pattern in ("", "output.*/", "logdir/output.*/"):
        if found := [path.parent for path in folder.glob(f"{pattern}1best_recog")]:
            return _by_number(found)
    return []


def _espnet(folder: Path, encoding: str) -> Iterator[_Hypothesis]:
    """`Nbest_recog` has the Nth hypothesis of each utterance that has as many."""
    names = (re.fullmatch("([0-9]+)best_recog", path.name) for path in folder.iterdir())
    ranks = sorted(int(name[1]) for name in names if name)
    best, *others = (_espnet_rank(folder, rank, encoding) for rank in ranks)
    waiting = [next(other, None) for other in others]
    for first in best:
        yield first
        for index, hypothesis in enumerate(waiting):
            if hypothesis and hypothesis.name == first.name:
                yield hypothesis
                waiting[index] = next(others[index], None)
    for hypothesis in filter(None, waiting):
        raise hypothesis.line.error("1best_recog lacks this utterance, or has another order")


def _espnet_rank(folder: Path, rank: int, encoding: str) -> Iterator[_Hypothesis]:
    files = (_lines(folder / f"{rank}best_recog" / name, encoding) for name in ("text", "score"))
    for line, other in zip_longest(*files):
        if not (line and other) or line.key_and_rest()[0] != other.key_and_rest()[0]:
            raise (line or other).error("the files text and score must list the same utterances")
        (name, text), (_, field) = line.key_and_rest(), other.key_and_rest()
        score = other.parse(tensor[1] if (tensor := _TENSOR.fullmatch(field)) else field, "score")
        yield _Hypothesis(name=name, rank=rank, score=score, text=text, line=line)


def _espnet_json(lines: Iterable[_Line], name: str) -> Iterator[Utterance]:
    """ESPnet 1's `data.json`."""
    results = parse_json((f"{line.text}\n" for line in lines), name, "give ESPnet's data.json")
    try:
        for key, entry in results["utts"].items():
            texts = [output["rec_text"].removesuffix("<eos>") for output in entry["output"]]
            scores = [float(output["score"]) for output in entry["output"]]
            if not (scores and all(map(math.isfinite, scores))):
                raise ValueError(f"{key!r:.60} has no finite scores")
            yield Utterance(
                name=key, texts=[text.replace("▁", " ") for text in texts], scores=scores
            )
    except (*MALFORMED, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{name} is JSON, but not ESPnet's results: {cause!s:.100}") from None
