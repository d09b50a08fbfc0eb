"""Archives, JSON and binary files given as text: each is read, or refused with a remedy."""

import gzip
import io
import json
import pickle
import random
import struct
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch

from fewmax import InputError
from fewmax.text import sources
from fewmax.text.sources import read_files, read_text

LINES = ["the café is open", 'a "cat" sat']
TEXT = "".join(line + "\n" for line in LINES)
RECORDS = [{"id": n, "text": line} for n, line in enumerate(LINES)]


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def tarred(mode):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=mode) as archive:
        archive.addfile(tarfile.TarInfo("empty.txt"))
    return content.getvalue()


def saved_by(save):
    save(content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def text_of(tmp_path):
    def read(content, field=None, name="data", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return "".join(read_text([tmp_path / name], encoding, field))

    return read


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_a_zip_is_read_as_a_folder_is(text_of, method):
    members = {
        "c/b.txt": "three".encode("utf-16"),
        "c/": b"",
        "c/a/z.txt.gz": gzip.compress(b"one\r\ntwo"),
        "c/d.jsonl": json.dumps({"text": "four"}),
        "c/.DS_Store": b"\0\0\0\1Bud1",
        "__MACOSX/c/._b.txt": b"\0\5\x16\7",
    }
    assert text_of(zipped(members, method), "text") == "one\ntwo\nthree\nfour\n"


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_members_of_one_name_are_each_read(text_of):
    with zipfile.ZipFile(content := io.BytesIO(zipped({"a": "first"})), "a") as archive:
        archive.writestr("a", "second")
    assert text_of(content.getvalue()) == "first\nsecond\n"


def with_password(content):
    flags = content.index(b"PK\1\2") + 8
    return content[:flags] + b"\1" + content[flags + 1 :]


BAD_ZIPS = {
    "cut short": zipped({"a": TEXT})[:-30],
    "damaged.*Bad CRC": zipped({"a": TEXT}, zipfile.ZIP_STORED).replace(b"open", b"shut"),
    "no files to read": zipped({}),
    "password.*unpack": with_password(zipped({"a": TEXT})),
}
NOT_TEXT = {
    "zip in a zip": zipped({"a": zipped({"b": TEXT})}),
    "compressed zip": gzip.compress(zipped({"b": TEXT})),
    "Word": zipped({"[Content_Types].xml": "<a/>", "word/document.xml": "<a/>"}),
    "EPUB": zipped({"mimetype": "application/epub+zip", "a.html": "<a/>"}),
    "tar": tarred("w"),
    "tar.gz": tarred("w:gz"),
    "zstd": b"\x28\xb5\x2f\xfd\x24\x05\x29\0\0words",
    "PDF": b"%PDF-1.4\n1 0 obj\n",
    "RTF": rb"{\rtf1\ansi words}",
    "pickle": pickle.dumps(LINES),
    "pickle of protocol 0": pickle.dumps(["a b"], 0),
    "NumPy": saved_by(lambda file: np.savez(file, np.ones(3))),
    "PyTorch": saved_by(lambda file: torch.save(torch.ones(3), file)),
    "safetensors": safetensors.numpy.save({"a": np.ones(3)}),
    "fastText": struct.pack("<2i", 793712314, 12),
    "ARPA": b"\n\\data\\\nngram 1=3\n",
    "word2vec": b"1 50\nthe " + np.linspace(-1, 1, 50, dtype="<f4").tobytes(),
    "random bytes": random.Random(0).randbytes(999),
}


@pytest.mark.parametrize("message", BAD_ZIPS)
def test_a_zip_that_cannot_be_read_is_explained(text_of, message):
    with pytest.raises(InputError, match=message):
        text_of(BAD_ZIPS[message])


@pytest.mark.parametrize("kind", NOT_TEXT)
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_what_is_not_text_is_refused(text_of, kind, encoding):
    with pytest.raises(InputError, match=r"not plain text.*Unpack an archive"):
        text_of(NOT_TEXT[kind], encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "gb18030", "cp1251"])
def test_text_in_another_encoding_needs_its_name(text_of, encoding):
    content = ("кот сидел на ковре\r\n" * 50).encode(encoding)
    with pytest.raises(InputError, match="another encoding"):
        text_of(content)
    assert text_of(content, encoding=encoding) == "кот сидел на ковре\n" * 50


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
def test_json_needs_a_field_and_is_then_read(text_of, tmp_path, monkeypatch, indent):
    monkeypatch.setattr(sources, "RECORDS_AT_ONCE", 1)
    for value in (RECORDS, RECORDS[0], {"data": RECORDS}, LINES, [LINES], [[*range(20)]]):
        with pytest.raises(InputError, match=r"is JSON.*field"):
            text_of("\n" + json.dumps(value, indent=indent))
    assert text_of(json.dumps(RECORDS[0], indent=indent), "text") == LINES[0] + "\n"
    assert text_of(json.dumps(RECORDS, indent=indent), "text") == TEXT
    documents = read_files([tmp_path / "data"], "utf-8", "text")
    assert [*next(documents).entries()] == [[line] for line in LINES]


def test_json_that_cannot_be_read_is_explained(text_of, monkeypatch):
    with pytest.raises(InputError, match="data, record 3: there is no field 'text' in 'a'"):
        text_of(json.dumps([*RECORDS, "a"]), "text")
    with pytest.raises(InputError, match="not one JSON value"):
        text_of(json.dumps(RECORDS)[:-1], "text")
    monkeypatch.setattr(sources, "MAX_LINE_CHARACTERS", 20)
    with pytest.raises(InputError, match="more than 20 characters, the limit"):
        text_of(json.dumps(RECORDS), "text")


@pytest.mark.parametrize(
    "line",
    ["[noise] a", "[1, 2] a", '["Hi," he said]', '["Help"] is a song', "{breath} a", "PAR1 a", "["],
)
def test_prose_that_opens_like_something_else_is_prose(text_of, line):
    assert text_of(f"{line}\nb\n") == f"{line}\nb\n"
