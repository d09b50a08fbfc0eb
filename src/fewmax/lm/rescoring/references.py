"""The true text of each utterance."""

import unicodedata
import warnings

from fewmax._errors import InputError, option
from fewmax.lm.rescoring.lists import table_row
from fewmax.text.reader import Source, name_of, read_lines
from fewmax.text.vocabulary import refuse_long_tokens

_ID_TITLES = ("id", "utterance", "utterance_id", "utt", "utt_id", "uttid", "key")


class References:
    """Lines of `utterance words`. For numbered utterances, as Moses's, also plain lines."""

    def __init__(self, source: Source, encoding: str, first_utterance: str) -> None:
        self.name, self._taken = name_of(source), 0
        lines = list(read_lines(source, encoding))
        keyed = _keyed(lines, first_utterance, self.name)
        if keyed and keyed[0][1].lower() in _ID_TITLES and keyed[0][1] != first_utterance:
            del keyed[0]
        numbers = sum(key.isdecimal() for _, key, _ in keyed)
        if first_utterance.isdecimal() and 2 * numbers <= len(keyed):
            if first_utterance != "0":
                raise InputError(f"the list does not start at 0, so {self.name} needs its ids")
            keyed = [(index + 1, str(index), line) for index, line in enumerate(lines)]
        self._texts: dict[str, str] = {}
        for number, key, text in keyed:
            if (key := unicodedata.normalize("NFC", key)) in self._texts:
                raise InputError(
                    f"{self.name}, line {number:,}: {key!r:.60} comes twice. A line of "
                    f"{option('references')} is an utterance's id and then its words"
                )
            refuse_long_tokens(text.split(), self.name)
            self._texts[key] = text

    def take(self, name: str) -> str:
        if (name := unicodedata.normalize("NFC", name)) not in self._texts:
            raise InputError(f"{self.name} has no line that starts with the id {name!r:.60}")
        self._taken += 1
        return self._texts.pop(name)

    def rest(self) -> list[str]:
        """The references that were not taken. A recogniser may fail on a few, but not on most."""
        if not (rest := {key: text for key, text in self._texts.items() if text.strip()}):
            return []
        problem = (
            f"the list has no hypotheses for {len(rest):,} of the {len(rest) + self._taken:,} "
            f"utterances in {self.name}, such as {next(iter(rest))!r:.60}"
        )
        if len(rest) > self._taken:
            raise InputError(f"{problem}. Give the whole list, or only its own references")
        warnings.warn(f"{problem}. Their words count as deletions", stacklevel=2)
        return list(rest.values())


def _keyed(lines: list[str], known_id: str, name: str) -> list[tuple[int, str, str]]:
    """The number, the id and the text of each line. A known id shows how the table was saved."""
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    for separator in "\t,; ":
        quoted, bare = f'"{known_id}"{separator}', known_id + separator
        starts = (quoted,) if separator == " " else (quoted, bare)
        if separator in ",;" and known_id.isdecimal() and not _is_numbered(lines, separator):
            continue  # a plain sentence may start with "0,"
        if sample := next((line for _, line in numbered if line.startswith(starts)), ""):
            is_quoted = sample.startswith(quoted) or all(x.endswith('"') for _, x in numbered)
            rows = [(n, table_row(line, separator, is_quoted)) for n, line in numbered]
            for number, row in rows:
                # Tabs alone may stand between words, but beside spaces they part columns.
                if any(map(str.strip, row[2:])) and separator != " " and " " in "".join(row):
                    raise InputError(
                        f"{name}, line {number:,}: there are more fields than an id and a text"
                    )
            return [(n, key.strip(), " ".join(rest)) for n, (key, *rest) in rows if key]
    rows = [(number, line.split(maxsplit=1)) for number, line in numbered]
    return [(number, key, "".join(rest)) for number, (key, *rest) in rows]


def _is_numbered(lines: list[str], separator: str) -> bool:
    numbered = sum(line.partition(separator)[0].strip('"').isdecimal() for line in lines)
    return 2 * numbered > len(lines)
