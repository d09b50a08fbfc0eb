"""Rated pairs and analogies, as spreadsheets, R, pandas and the well-known sets write them."""

import fuzz
import fuzz_tables
import pytest
from table_layouts import ANALOGIES, ANALOGY_LAYOUTS, PAIR_LAYOUTS, PAIRS, analogies_as, pairs_as

from fewmax import InputError
from fewmax.vectors.evaluation.questions import Analogies, Pairs, read_questions


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, columns=None):
        (tmp_path / "set").write_text(content, encoding="utf-8")
        return read_questions(tmp_path / "set", "utf-8", columns)

    return write_and_read


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
def test_pairs(read, layout):
    assert read(pairs_as(*PAIR_LAYOUTS[layout])) == PAIRS


@pytest.mark.parametrize("layout", ANALOGY_LAYOUTS)
def test_analogies(read, layout):
    assert read(analogies_as(*ANALOGY_LAYOUTS[layout])) == Analogies(words=ANALOGIES, sections={})


@pytest.mark.parametrize(
    ("titles", "row", "columns"),
    [
        ("", "{a},{b},{n},{r}", [1, 2, 4]),
        ("", "N {b} {r} {a}", [4, 2, 3]),
        ("# word1 word2 sd score", "{a} {b} 0.{k} {r}", [1, 2, 4]),
        ("w1,w2,similarity,relatedness", "{a},{b},{k},{r}", [1, 2, 4]),
    ],
)
def test_the_user_chooses_the_columns_of_another_layout(read, titles, row, columns):
    with pytest.raises(InputError, match="`columns`"):
        read(pairs_as(titles, row))
    assert read(pairs_as(titles, row), columns) == PAIRS
    for wrong, message in [([1, 2], "takes the"), ([0, 1, 2], "1 or more"), ([1, 2, 9], "line 2")]:
        with pytest.raises(InputError, match=message):
            read(pairs_as(titles, row), wrong)


def test_sections_come_from_a_column_or_from_padded_lines(read):
    expected = Analogies(words=ANALOGIES, sections={"s0": [0], "s1": [1]})
    vecto = analogies_as(",type,word1,word2,word3,target", "{n},: s{n},{0},{1},{2},{3}")
    assert read(vecto + "\n2,,,,,") == expected
    assert read(analogies_as("", '": s{n}",,,\n{0},{1},{2},{3}')) == expected


@pytest.mark.parametrize("titles", ["", "item1,item2,score\n", "user,friend,rating\n"])
def test_words_may_be_numbers(read, titles):
    assert read(titles + "1,7,0.5\n2,9,3\n") == Pairs(
        words=[["1", "7"], ["2", "9"]], ratings=[0.5, 3]
    )


@pytest.mark.parametrize("first", ["the cat 3", "word mean 3.5"])
def test_a_first_pair_above_words_that_are_numbers_is_no_titles(read, first):
    assert len(read(first + "\nseven 7 1\neight 8 2\n").words) == 3


def test_under_a_section_an_answer_may_be_a_number(read):
    assert read(": digits\none two six 7\n").words == [["one", "two", "six", "7"]]


def test_rated_pairs_may_stand_under_a_section(read):
    assert read(": nouns\na b 1.5\nc d 2\n").words == [["a", "b"], ["c", "d"]]


def test_a_word_may_be_a_quote(read):
    assert read('" quote 3\nsay " 2\n').words == [['"', "quote"], ["say", '"']]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pairs_as("w1,w2,similarity,relatedness", "{a},{b},{r},{k}"), "'similarity, relatedness'"),
        (pairs_as("word1,word2,rater1,rater2", "{a},{b},{r},{k}"), "the column of ratings"),
        (pairs_as("word1,word2,rank", "{a},{b},{n}"), "the column of ratings"),
        (pairs_as("domain,cue,response,score", "pets,{a},{b},{r}"), "the columns of the words"),
        (pairs_as("", "{a} {b} {k} {r}"), "no titles.*`columns`"),
        (pairs_as("", "{a},{b},{c}"), "no titles.*`columns`"),
        (pairs_as("", "pets {a} {b} {r}"), "no titles.*`columns`"),
        (pairs_as("word1,word2,score", "{a},{b},{c}"), "line 2: .* decimal comma"),
        ("word1,word2,score,sd\na,b,1,2\nc,d,,3\ne,f,2,1\n", "line 3: expected two words and"),
        ("simple easy inf\na b 1\nc d 2\n", "line 1: expected two words and"),
        ("simple easy 5.9*\na b 1\nc d 2\n", "line 1: expected two words and"),
        ("simple,easy,about 5.9\na,b,1\nc,d,2\n", "line 1: expected two words and"),
        ("simple easy NA\na b 1\nc d 2\n", "line 1: expected two words and"),
        ('a,b,1\n"c,d,2\ne,f,3\n', "line 2: .* quotes are closed"),
        ("a;b;987\nc;d;1,234\n", "line 2: .* between thousands"),
        ("a b c d\ne f g h i\nj k l m\n", "line 2: .* no titles"),
        (pairs_as("", "N;{a};{r};{b}"), "no titles.*`columns`"),
        (pairs_as("", "{a};{r};{b};{k}"), "no titles.*`columns`"),
        ("word1 word2 age score sd\na b 5 1 2\nc d  3 4\ne f 6 2 1\n", "line 3: expected 5 fields"),
        ("id,word1,word2,score\n", "has no questions"),
        ("type,word2,word3,target\nsex,king,woman,queen\n", "the columns of the words"),
        ("a b 1\nworld war 2 5\nc d 2\n", "no titles.*`columns`"),
    ],
)
def test_an_ambiguous_set_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_damaged_files_are_read_or_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(fuzz.CASES, "tables", fuzz_tables.tables_case)
    assert {fuzz.run_case("tables", tmp_path, seed) for seed in range(300)} == {"read", "refused"}
