"""How often `score` ranks a real sentence above junk of the same length.

    python -m benchmarks.language_models.junk MODEL TEXT [--sentences 100] [--exact]

TEXT is held-out text in the model's language. The sentences are the openings of its lines.
Random letters match their length in UTF-8 bytes, and a character outside ASCII counts as a word.
"""

import argparse
import random
import re
import string
from pathlib import Path

from benchmarks.common import print_table
from fewmax import lm
from fewmax.text.reader import read_lines

MIN_CHARACTERS, MAX_CHARACTERS = 20, 120


def junk_like(line: str, chance: random.Random) -> dict[str, str]:
    def letters(found: re.Match[str]) -> str:
        return "".join(chance.choices(string.ascii_lowercase, k=len(found[0].encode())))

    # Reading UTF-8 as Latin-1 leaves ASCII as it is, so that is first shifted into Cyrillic.
    foreign = re.sub("[!-~]", lambda found: chr(0x430 + ord(found[0]) % 32), line)
    return {
        "`xq` for each word": " ".join("xq" for _ in re.finditer(r"[!-~]+|\S", line)),
        "random letters for each word": re.sub(r"\S", letters, line),
        "one string of random letters": re.sub(".", letters, line),
        "UTF-8 read as Latin-1": foreign.encode().decode("latin-1")[: len(line)],
        "UTF-8 read as UTF-16": line.encode().decode("utf-16-le", "ignore"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--sentences", type=int, default=100)
    parser.add_argument("--exact", action="store_true")
    arguments = parser.parse_args()
    model, chance = lm.load(arguments.model), random.Random(0)
    openings = [line.strip()[:MAX_CHARACTERS] for line in read_lines(arguments.text)]
    openings = [line.rsplit(" ", 1)[0] for line in openings]
    real = chance.sample([s for s in openings if len(s) >= MIN_CHARACTERS], arguments.sentences)
    wins: dict[str, int] = {}
    for line in real:
        junk = junk_like(line, chance)
        own, *others = model.score([line, *junk.values()], exact=arguments.exact)
        for kind, other in zip(junk, others, strict=True):
            wins[kind] = wins.get(kind, 0) + (own.score > other.score)
    print_table(["junk", f"the real sentence wins, of {len(real)}"], wins.items())
