"""Feed damaged files to the parsers. Each must give a result or an `InputError`, and soon.

    python tests/support/fuzz.py text|vectors|fasttext|model SECONDS [SEED]

The tests run a few cases of each. This runs many, under limits on time and memory.
"""

import bz2
import faulthandler
import functools
import gzip
import io
import json
import lzma
import math
import random
import re
import resource
import shutil
import struct
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from fewmax import InputError, lm, vectors
from fewmax.lm.scoring import numpy_scorer
from fewmax.lm.scoring.lines import TextScorer
from fewmax.lm.storage import folder as model_files
from fewmax.text import reader
from fewmax.text.sources import read_text
from fewmax.text.stream import stream_text
from fewmax.text.tokenizers import TOKENIZERS
from fewmax.vectors.formats import fasttext

SAMPLES = Path(__file__).parents[1] / "samples"
TEXT = "The cafe\u0301's <unk> ran.\r\n我们喜欢北京。\t한글 हिन्दी\u00a0[/red]\x1b[31m 😀\n\n3.5 x\n"
TEXT += "<s> [noise] <UNK>{a-b} [1] </s>\n"
ODD_BYTES = [
    b"\0",
    b"\n",
    b"\r",
    b" ",
    b"\t",
    b"\xff",
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"\xe4\xb8",
    b'"',
]
ODD_BYTES += [b"nan", b"1e999", b"-", b"<unk>", b"\\ud800", b"[", b"{", b"\xcc\x81", b"\xff" * 8]
ODD_BYTES += [b"<s>", b"</s>", b"<", b">", b"]", b"}"]
ODD_NUMBERS = [0, 1, -1, 2, 7, 4096, 2**31, 2**63, 10**30, 10**400]
ODD_VALUES = [*ODD_NUMBERS, None, True, 0.5, math.nan, math.inf, "", "\ud800", [], {}, [[]], "lstm"]
ODD_VALUES += ["transformer", "log-bilinear", "softmax", "jieba", "auto", "\n", "a b"]
ENCODINGS = ["utf-8"] * 6 + ["utf-16", "utf-16-le", "gb18030", "cp1252", "utf-32", "utf-7"]
SECONDS_FOR_A_CASE, MEMORY_LIMIT = 60, 8 << 30


def mutate(content, chance):
    content = bytearray(content)
    for _ in range(chance.choice([0, 1, 1, 1, 2, 3, 8])):
        start = chance.randrange(len(content) + 1)
        end = min(len(content), start + int(60 ** chance.random()))
        match chance.randrange(7):
            case 0:
                content[start : start + 1] = chance.randbytes(1)
            case 1:
                content[start:start] = chance.choice(ODD_BYTES) * chance.choice([1, 1, 2, 3000])
            case 2:
                del content[start:end]
            case 3:
                del content[start:]
            case 4:
                content[start:end] *= chance.choice([2, 50, 2000])
            case 5:
                content[start:end] = chance.randbytes(end - start)
            case 6 if numbers := list(re.finditer(rb"\d+", bytes(content[:4000]))):
                content[slice(*chance.choice(numbers).span())] = b"%d" % chance.choice(ODD_NUMBERS)
    return bytes(content)


def zip_compress(content, chance):
    method = chance.choice(
        [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    )
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in chance.sample(
            ["a", "b/é.txt", "c.jsonl", "__MACOSX/._a"], chance.randint(1, 2)
        ):
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


def mutate_and_pack(content, chance):
    pack = chance.choice(
        [None] * 6
        + [functools.partial(zip_compress, chance=chance)] * 2
        + [gzip.compress, bz2.compress, functools.partial(lzma.compress, preset=0)]
    )
    if pack is None:
        return mutate(content, chance)
    return mutate(pack(content), chance) if chance.random() < 0.5 else pack(mutate(content, chance))


def text_case(folder, chance):
    """What the compiled scanner accepts, it must split as `Tokenizer.split` does."""
    field, encoding = chance.choice([None, None, "a.b"]), chance.choice(ENCODINGS)
    records = [{"a": {"b": TEXT}}] * 2
    forms = [
        "\n".join(map(json.dumps, records)),
        *(json.dumps(records, indent=n) for n in (None, 1)),
    ]
    text = TEXT if field is None and chance.random() < 0.9 else chance.choice(forms)
    marks = chance.random() < 0.8
    wanted = chance.choice(["auto", *TOKENIZERS])
    path = folder / "text"
    path.write_bytes(mutate_and_pack(text.encode(encoding, "ignore"), chance))
    stream, tokenizer = stream_text(read_text([path], encoding, field), wanted, marks)
    lines = "".join(read_text([path], encoding, field)).split("\n")[:-1]
    expected = [token for line in lines for token in [*tokenizer.split(line), "\n"]]
    assert [stream.tokens[index] for index in stream.ids] == expected


@functools.cache
def vector_files():
    words, matrix = ["the", "café", "马", "7"], np.linspace(-2, 2, 20, dtype="<f4").reshape(4, 5)
    rows = list(zip(words, matrix, strict=True))
    glove = "".join(f"{word} {' '.join(f'{x:.4f}' for x in row)}\n" for word, row in rows).encode()
    binary = b"4 5\n" + b"".join(word.encode() + b" " + row.tobytes() + b"\n" for word, row in rows)
    saved = (SAMPLES / "vectors-checkpoint-format-2" / "words.vec.checkpoint").read_bytes()
    return [glove, b"4 5\n" + glove, binary, saved]


def vectors_case(folder, chance):
    path = folder / "vectors"
    path.write_bytes(mutate_and_pack(chance.choice(vector_files()), chance))
    limit, encoding = chance.choice([None, None, 2]), chance.choice(ENCODINGS)
    model = vectors.load(path, limit=limit, encoding=encoding)
    assert np.isfinite(model.matrix).all()
    questions = chance.choice([": a\nthe café 马 7\n" * 3, "the\tcafé\t3.5\n马\t7\t1\nthe\t7\t2\n"])
    path.write_bytes(mutate_and_pack(questions.encode(), chance))
    model.evaluate(path)


def fasttext_case(folder, chance):
    """Most damage is to the header's numbers. What opens must serve words, and be saved again."""
    names = ["skipgram.bin", "cbow.bin", "words.bin"] * 3 + ["supervised.bin", "supervised.ftz"]
    content = bytearray((SAMPLES / "fasttext" / chance.choice(names)).read_bytes())
    for _ in range(chance.choice([0, 0, 1, 1, 2, 3])):
        place = chance.choice([4 * chance.randrange(1, 23), chance.randrange(len(content) - 4)])
        (old,) = struct.unpack_from("<i", content, place)
        new = chance.choice([*ODD_NUMBERS[:6], 64, 2**16, 2**31 - 1, -(2**31), old - 1, old + 1])
        struct.pack_into("<I", content, place, new % 2**32)
    path, limit = folder / "model", chance.choice([None, None, 2])
    path.write_bytes(mutate_and_pack(content, chance) if chance.random() < 0.6 else content)
    options = {"encoding": chance.choice(ENCODINGS), "mmap": chance.random() < 0.3}
    model = vectors.load(path, limit=limit, **options)
    assert np.isfinite(model.matrix).all()
    model.most_similar(model.words[0])
    assert np.isfinite(model.get_mean_vector(["", "unseen", "\ud800", "马"])).all()
    (folder / "copy").write_bytes(b"".join(fasttext.encode(model.store)))
    again = vectors.load(folder / "copy", encoding=options["encoding"] if model.ngrams else "utf-8")
    assert (again.matrix == model.matrix).all()


def mutate_json(value, chance):
    if not isinstance(value, dict | list) or not value or chance.random() < 0.05:
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json(value[key], chance)
    return value


def mutate_tensors(path, chance):
    """Saved without a checksum, so that the later checks are reached."""
    arrays = load_file(path)
    array = arrays.pop(name := chance.choice(sorted(arrays)))
    options = [array[None], array.reshape(-1)[:0], array.reshape(-1)[:-1], array.astype("f2")]
    options += [array.astype("i8"), array.astype(bool), np.zeros_like(array)]
    options += [
        np.full(array.shape, x).astype(array.dtype) for x in (-1, 1e30, 2**31 - 1, math.nan)
    ]
    arrays[name if chance.random() < 0.9 else "other"] = chance.choice(options).copy()
    save_file(arrays, path)


def model_case(folder, chance):
    kinds = ["lm-format-1", *(f"lm-format-2/{name}" for name in lm.settings.MODELS)]
    sample, folder = SAMPLES / chance.choice(kinds), folder / "model"
    shutil.rmtree(folder, ignore_errors=True)
    path = chance.choice(sorted(shutil.copytree(sample, folder).iterdir()))
    if chance.random() < 0.3 or path.suffix == ".jsonl":
        path.write_bytes(mutate(path.read_bytes(), chance))
    elif path.suffix == ".json":
        path.write_text(json.dumps(mutate_json(json.loads(path.read_bytes()), chance)))
    else:
        mutate_tensors(path, chance)
    lines = ["the café is hot", "", "<s> [noise] <unk> xq \ud800 </s>"]
    description = model_files.read_description(folder)
    if id_scorer := numpy_scorer.open_scorer(folder, description):
        scorer = TextScorer(
            description.vocabulary.tokenizer(description.settings.tokenizer), description.vocabulary
        )
        scorer.score(lines, id_scorer.score_lines)
    model = lm.load(folder, device="cpu")
    model.score(lines)
    model.predict("the")
    model.generate("the", max_tokens=2, seed=0)
    settings = model_files.read_description(sample).settings
    lm.train(SAMPLES / "lm-format-2/text.txt", folder, settings=settings, resume=True, device="cpu")


CASES = {"text": text_case, "vectors": vectors_case, "fasttext": fasttext_case, "model": model_case}


def run_case(name, folder, seed):
    chance, usual = random.Random(seed), reader.CHUNK_BYTES
    reader.CHUNK_BYTES = chance.choice([7, 64, usual])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            CASES[name](folder, chance)
    except InputError:
        return "refused"
    finally:
        reader.CHUNK_BYTES = usual
    return "read"


def main(name, seconds, first_seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    faulthandler.enable()
    torch.set_num_threads(1)
    tally, slowest, end = Counter(), 0, time.monotonic() + float(seconds)
    with tempfile.TemporaryDirectory() as folder:
        while (start := time.monotonic()) < end:
            seed = int(first_seed) + tally.total()
            faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
            try:
                tally[run_case(name, Path(folder), seed)] += 1
            except Exception as error:
                tally["crashed"] += 1
                print(f"seed {seed}: {error!r:.200}", flush=True)
            slowest = max(slowest, time.monotonic() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{name}: {dict(tally)}; slowest {slowest:.1f} s; peak memory {peak} MiB")
    sys.exit(tally["crashed"] > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
