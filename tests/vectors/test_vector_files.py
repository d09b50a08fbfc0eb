"""Vector files, as fewmax and other tools write them."""

import bz2
import contextlib
import gzip
import io
import lzma
import pickle
import struct
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from fewmax import InputError, vectors
from fewmax.text import reader
from fewmax.vectors import Vectors
from fewmax.vectors.formats import loading
from fewmax.vectors.formats.binary_rows import BinaryRows

WORDS = ["the", "1990", "café", "мир", "#", '"']
MATRIX = np.random.default_rng(0).normal(size=(6, 4)).round(5).astype(np.float32)
ROWS = "".join(
    f"{word} {' '.join(f'{value:.5f}' for value in row)}\n"
    for word, row in zip(WORDS, MATRIX, strict=True)
)
TEXT = "6 4\n" + ROWS


def binary(words=WORDS, matrix=MATRIX, end=b"\n", header=b"6 4\n"):
    rows = zip(words, matrix, strict=True)
    return header + b"".join(w.encode() + b" " + struct.pack("<4f", *row) + end for w, row in rows)


def written_by(save):
    save(file := io.BytesIO(), MATRIX)
    return file.getvalue()


def zipped(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), TEXT, zipfile.ZIP_DEFLATED)
    return file.getvalue()


FORMS = {
    "word2vec text": TEXT.encode(),
    "fastText, with a space after each row": ("6 4\n" + ROWS.replace("\n", " \n")).encode(),
    "GloVe": ROWS.encode(),
    "binary": binary(),
    "binary without newlines": binary(end=b""),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "GloVe with a byte-order mark": ROWS.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace(" ", "\t").encode(),
    "doubled spaces": TEXT.replace(" ", "  ").encode(),
    "indented": TEXT.replace("\n", "\n ").encode(),
    "blank lines": ("\n" + TEXT.replace("\n", "\n\n")).encode(),
    "no final newline": TEXT.rstrip().encode(),
    "gzip of binary": gzip.compress(binary(), mtime=0),
    "zip": zipped("words.vec", "__MACOSX/._words.vec"),
    "bzip2": bz2.compress(ROWS.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, **options):
        path = tmp_path / "misnamed.bin"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return vectors.load(path, **options)

    return write_and_load


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("in_pieces", [False, True])
def test_every_form_is_told_by_its_content(load, monkeypatch, form, in_pieces):
    if in_pieces:
        monkeypatch.setattr(loading, "SAMPLE_BYTES", 45)
        monkeypatch.setattr(reader, "CHUNK_BYTES", 1)
    for limit in (None, 2, 6, 99):
        model = load(FORMS[form], limit=limit)
        assert model.words == WORDS[:limit]
        assert (model.matrix == MATRIX[:limit]).all()


@pytest.mark.parametrize("form", ["word2vec text", "binary", "binary without newlines"])
@pytest.mark.filterwarnings("error")
def test_a_file_cut_anywhere_is_noticed(load, form):
    content = FORMS[form]
    for size in range(4, len(content) - (form != "binary without newlines")):
        with pytest.raises(InputError, match="cut short"):
            load(content[:size])


@pytest.mark.filterwarnings("error")
def test_glove_cut_inside_a_line_is_noticed(load):
    start = ROWS.index("\n#") + 1
    for size in range(start + 1, ROWS.index("\n", start)):
        with pytest.raises(InputError, match=r"inside line 5|its last number"):
            load(ROWS[:size])


@pytest.mark.parametrize("pack", [bytes, lambda content: gzip.compress(content, mtime=0)])
@pytest.mark.parametrize("header", [b"9999999999999 4\n", b"6 9999999999999\n", b"7 4\n"])
@pytest.mark.parametrize("body", [ROWS.encode(), binary(header=b"")], ids=["text", "binary"])
def test_a_header_that_promises_too_much_costs_no_memory(load, pack, header, body):
    with pytest.raises(InputError, match="cut short"):
        load(pack(header + body))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"0 100\n", "has no vectors"),
        (b"Call me Ishmael.\n", "not a vector file: line 1"),
        (b"\xba\x16\x4f\x2f\x0c\x00\x00\x00", "cut short"),
        (pickle.dumps([1], 4), "not a vector file.*gensim pickle"),
        (struct.pack("<12id", 100, 5, 5, 5, 5, 1, 2, 2, 2_000_000, 3, 6, 100, 1e-4), "since 2017"),
        (b"PK\x03\x04", "zip archive"),
        (zipped("50d.txt", "100d.txt"), "zip archive of 2 files.*100d.txt, 50d.txt"),
        (written_by(np.save), "not a vector file"),
        (written_by(np.savez), "not a vector file"),
        (written_by(np.savetxt), "numbers, and no words"),
        (safetensors.numpy.save({"table": MATRIX}), "not a vector file"),
        ('{"the": [0.5, 1]}', "not a vector file: line 1"),
        ("the, 0.5, 1.5\nof, 1.5, 2.5\n", "only spaces or tabs"),
        (b"\x89PNG\r\n\x1a\n\0\0", "neither word2vec binary nor text"),
        ("5 4\n" + ROWS, "more rows than the 5"),
        (binary(header=b"5 4\n"), "more rows than the 5"),
        (binary(header=b"6 3\n"), "header"),
        ("6 3\n" + ROWS, "line 2: 'the' has 4 numbers, not 3"),
        ("a 1 2\nb 1 2 3\n", "line 2: 'b' has 3 numbers, not 2"),
        ("2 2\na 1 2\nb 1 x\n", "line 3: 'x' is not a number"),
        ("2 2\na 0,5 2\nb 1,5 1\n", "line 2: '0,5' is not a number"),
        ("a 1 2\nb nan 2\n", "row 2: the vector of 'b' holds NaN"),
        ("2 2\ncafé nan nan\nb nan nan\n", "row 1: the vector of 'café' holds NaN"),
        ("a 1 2\nb 1 2 c 4 5\n", "line 2: two rows have lost the line end"),
        ("a 1 2\nb 1e99 2\n", "NaN or infinity"),
        (binary(matrix=MATRIX * np.inf), "row 1: .* NaN or infinity"),
        (FORMS["gzip of binary"][:-20], "cut short"),
    ],
)
def test_a_bad_file_is_explained(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.filterwarnings("error")
def test_a_short_last_number_is_read(load):
    last = "b 0.12345 0.12345 0.12345 0.5"
    assert load("a 1.25 2.125 3.75 0.418\n" + ROWS + last)["b"][3] == 0.5
    with pytest.raises(InputError, match=r"cut short.*add a line end"):
        load(ROWS + last)  # every other number has five decimals
    for whole in (ROWS + last + "\n", ROWS + last + " ", "a 1.0 2.0 3.0 4.0\nb 1.0 2.0 3 0.5"):
        assert load(whole)["b"][3] == 0.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("write", "most_error"),
    [("{:.6f}".format, 0), ("{:.18e}".format, 0), ("{:#.9g}".format, 0), (str, 1e-3)],
    ids=["word2vec", "savetxt", "fewmax", "gensim"],
)
def test_a_cut_in_the_last_number_is_refused_unless_it_is_negligible(load, write, most_error):
    matrix = np.random.default_rng(0).normal(size=(30, 50)).astype(np.float32)
    text = "\n".join(f"w{n} {' '.join(map(write, row))}" for n, row in enumerate(matrix))
    whole = load(text).matrix
    assert whole == pytest.approx(matrix, abs=1e-6)
    for size in range(text.rindex(" "), len(text)):
        with contextlib.suppress(InputError):
            assert load(text[:size]).matrix[-1, -1] == pytest.approx(whole[-1, -1], rel=most_error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write", ["{:.5g}".format, str], ids=["GloVe", "gensim"])
def test_numbers_of_varying_length_need_no_final_line_end(load, write):
    matrix = np.random.default_rng(0).normal(size=(60, 10)).astype(np.float32)
    matrix[-1] = 0
    lines = [f"w{n} {' '.join(map(write, row))}" for n, row in enumerate(matrix)]
    for count in range(5, 61):
        assert len(load("\n".join(lines[:count]))) == count


@pytest.mark.parametrize("word", [" ", "  ", "", "\t", "new york", "a b c", "big cat", "北京 大学"])
@pytest.mark.parametrize("end", [b"", b"\n", None], ids=["gensim", "word2vec", "text"])
def test_a_word_may_be_or_hold_a_space(load, monkeypatch, word, end):
    monkeypatch.setattr(loading, "SAMPLE_BYTES", 200)
    monkeypatch.setattr(reader, "CHUNK_BYTES", 7)
    for place in range(6):
        words = [*WORDS[:place], word, *WORDS[place + 1 :]]
        matrix = np.random.default_rng(place).normal(size=(6, 16)).astype("<f4")
        rows = [
            f" {' '.join(map(str, row))}\n".encode() if end is None else b" " + row.tobytes() + end
            for row in matrix
        ]
        model = load(b"6 16\n" + b"".join(map(bytes.__add__, map(str.encode, words), rows)))
        assert (model.words, model.matrix.tobytes()) == (words, matrix.tobytes())


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_floats_that_look_like_the_rest_of_a_word_stay_floats(load, end):
    words = [f"w{number}" for number in range(20_000)]
    matrix = np.random.default_rng(0).normal(size=(len(words), 4)).astype("<f4")
    model = load(binary(words, matrix, end, b"20000 4\n"))
    assert (model.words, model.matrix.tobytes()) == (words, matrix.tobytes())


def test_the_quotes_of_write_table_are_no_part_of_a_word(load):
    assert load('"the" 1 2\n"\\"" 3 4\n').words == ["the", '"']


def test_gloves_odd_words_are_kept(load):
    model = load("a 1 2\n. . . 3 4\nat name@domain.com 5 6\n\x85 7 8\n 9 0\n")
    assert model.words == ["a", ". . .", "at name@domain.com", "\x85", ""]
    assert model.matrix.flatten().tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]


def test_a_repeated_word_keeps_its_first_row_with_a_warning(load):
    with pytest.warns(UserWarning, match="repeat a word, such as 'a'"):
        model = load("3 1\na 1\na 2\nb 3\n")
    assert (model.words, model.matrix.tolist()) == (["a", "b"], [[1], [3]])


def test_a_word_cut_inside_a_character_is_read_with_a_warning(load):
    with pytest.warns(UserWarning, match="row 2: the word is not valid utf-8"):
        model = load(b"2 1\nword 1\n" + "ありがとうござ".encode()[:-1] + b" 2\n")
    assert model.words == ["word", "ありがとうご\ufffd"]


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "café"), ("gb18030", "你好")])
def test_another_encoding_is_refused_with_its_place_or_read_on_request(load, encoding, word):
    for row in (b" 0.5\n", b" \0\0\0?"):
        content = b"2 1\na" + row + word.encode(encoding) + row
        with pytest.raises(InputError, match=r"row 2: .*`encoding`"):
            load(content)
        assert load(content, encoding=encoding)[word] == [0.5]


def test_words_of_a_binary_file_cannot_be_utf_16(load):
    with pytest.raises(InputError, match="are not utf-16"):
        load(binary(), encoding="utf-16")


@settings(max_examples=300)
@given(
    st.sampled_from(["word2vec text", "GloVe", "binary", "UTF-16"]),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 9), st.binary(max_size=4)), max_size=3),
)
def test_a_damaged_file_opens_or_is_refused(tmp_path_factory, form, edits):
    content, path = bytearray(FORMS[form]), tmp_path_factory.getbasetemp() / "damaged"
    for start, length, new in edits:
        content[start : start + length] = new
    path.write_bytes(content)
    with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
        assert np.isfinite(vectors.load(path).matrix).all()


ODD_WORDS = [
    "a\u00a0b",
    "\u3000",
    "猫" * 5000,
    "\x85",
    "\x0c",
    "\u2028",
    "\ufeff",
    "[/red]",
    "1",
    "e\u0301",
]
NAMES = ["words.vec", "words.bin", "words.txt.gz", "words.bin.xz", "words.BIN.bz2"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [1, 3000])
def test_what_is_written_reads_back_to_the_bit(tmp_path, name, dim):
    bits = np.random.default_rng(dim).integers(2**32, size=(len(ODD_WORDS), dim), dtype=np.uint32)
    matrix = np.nan_to_num(bits.view(np.float32))
    vectors.save(Vectors(ODD_WORDS, matrix), tmp_path / name)
    model = vectors.load(tmp_path / name)
    assert (model.words, model.matrix.tobytes()) == (ODD_WORDS, matrix.tobytes())


def test_numbers_at_every_edge_read_back_to_the_bit(tmp_path):
    edges = np.array([0, 3.4e38, *10.0 ** np.arange(-45, 39), *2.0 ** np.arange(-149, 128)], "f")
    row = np.concatenate(
        [np.nextafter(edges, np.float32(limit)) for limit in (0, np.inf)] + [edges]
    )
    vectors.save(Vectors("ab", [row, -row]), tmp_path / "edges")
    assert vectors.load(tmp_path / "edges").matrix.tobytes() == np.stack([row, -row]).tobytes()


@pytest.mark.parametrize("name", NAMES[:4])
def test_gensim_reads_ours_and_we_read_gensims(tmp_path, name):
    gensim, is_binary = pytest.importorskip("gensim.models"), ".bin" in name
    words = [*ODD_WORDS, *map(str, range(2, 1500))]
    matrix = np.random.default_rng(0).normal(size=(len(words), 50)).astype(np.float32)
    vectors.save(Vectors(words, np.asfortranarray(matrix)), tmp_path / name)
    peer = gensim.KeyedVectors.load_word2vec_format(tmp_path / name, binary=is_binary)
    peer.save_word2vec_format(str(tmp_path / "theirs"), binary=is_binary)
    back = vectors.load(tmp_path / "theirs")
    assert peer.index_to_key == back.words == words
    assert peer.vectors.tobytes() == back.matrix.tobytes() == matrix.tobytes()


def test_saving_loses_nothing(tmp_path):
    (path := tmp_path / "words").write_text("precious")
    for model, options, message in [
        (Vectors(WORDS, MATRIX), {}, "`overwrite=True`"),
        (Vectors(WORDS, MATRIX * np.inf), {"overwrite": True}, "NaN or infinity"),
        *[(Vectors([bad], [[1]]), {"overwrite": True}, "cannot be saved") for bad in " \n\ud800"],
        (Vectors([""], [[1]]), {"overwrite": True}, "cannot be saved"),
    ]:
        with pytest.raises(InputError, match=message):
            vectors.save(model, path, **options)
    assert path.read_text() == "precious"
    (tmp_path / "link").symlink_to(path)
    vectors.save(Vectors(WORDS, MATRIX), tmp_path / "link", overwrite=True)
    assert vectors.load(path).words == WORDS
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("end", [b"", b"\n"])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_long_binary_file_is_read_in_bulk_around_its_odd_words(load, monkeypatch, end, mmap):
    monkeypatch.setattr(loading, "SAMPLE_BYTES", 500)
    monkeypatch.setattr(reader, "CHUNK_BYTES", 1500)
    words = [f"wörd{n}" for n in range(600)]
    words[50::100] = ["new york", " ", "a b c", "", "wörd1", "big cats"]
    matrix = np.random.default_rng(0).normal(size=(600, 16)).astype("<f4")
    rows = (w.encode() + b" " + row.tobytes() + end for w, row in zip(words, matrix, strict=True))
    bulk, usual = [], BinaryRows._at_once
    monkeypatch.setattr(BinaryRows, "_at_once", lambda *a: bulk.append(usual(*a)) or bulk[-1])
    with pytest.warns(UserWarning, match="repeat a word"):
        model = load(b"600 16\n" + b"".join(rows), mmap=mmap)
    assert sum(len(each[0]) for each in bulk if each) > 300
    assert model.words == words[:450] + words[451:]
    assert model.near(matrix[599], top=1) == [("wörd599", pytest.approx(1))]
    assert isinstance(model.store.table, np.ndarray) != mmap
    assert not mmap or "matrix" not in vars(model.store)
    assert (model.matrix == np.delete(matrix, 450, 0)).all()


def test_a_mapped_file_is_cut_to_a_limit_and_outlives_its_replacement(tmp_path):
    (path := tmp_path / "words.bin").write_bytes(binary())
    model = vectors.load(path, mmap=True, limit=3)
    vectors.save(model, path, overwrite=True)
    assert (model[WORDS[:3]] == MATRIX[:3]).all()
    assert (vectors.load(path).matrix == MATRIX[:3]).all()


@pytest.mark.parametrize(("form", "cause"), [("GloVe", "text"), ("gzip of binary", "compressed")])
def test_what_cannot_be_mapped_is_named(load, form, cause):
    with pytest.raises(InputError, match=f"cannot map .*: it is {cause}.*`mmap=True`"):
        load(FORMS[form], mmap=True)


def test_a_word_past_the_limit_is_refused_everywhere(load, tmp_path):
    word = "a" * (2**20 + 1)
    for call in (
        lambda: load(f"{word} 1 2\n".encode()),
        lambda: vectors.save(vectors.Vectors([word], [[1]]), tmp_path / "out.bin"),
        lambda: vectors.train([[word, "b"]] * 9, tmp_path / "out.bin"),
    ):
        with pytest.raises(InputError, match="longer than the limit"):
            call()
