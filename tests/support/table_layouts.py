"""The same questions and weights, as spreadsheets, R, pandas and well-known sets write them."""

from fewmax.vectors.evaluation.questions import Pairs

PAIRS = Pairs(words=[["cat", "dog"], ["score", "mean"], ["cat", "sky"]], ratings=[9.25, 4.5, 1.0])
ANALOGIES = [["man", "king", "woman", "queen"], ["oak", "oaks", "elm", "elms"]]

# A line of titles, and the pattern of a row. `n` counts rows, and `c` has a decimal comma.
PAIR_LAYOUTS = {
    "plain": ("", "{a} {b} {r}"),
    "id": ("id,word1,word2,score", "{n},{a},{b},{r}"),
    "ids, shuffled": ("Pair ID,Score,Word B,Word A", "{k},{r},{b},{a}"),
    "id without titles": ("", "{n},{a},{b},{r}"),
    "rating first without titles": ("", "{r}\t{a}\t{b}"),
    "pandas": (",word1,word2,similarity", "{k},{a},{b},{r}"),
    "pandas, saved twice": (",Unnamed: 0,w1,w2,sim", "{n},{k},{a},{b},{r}"),
    "pandas without names": (",0,1,2", "{k},{a},{b},{r}"),
    "pandas without names or index": ("0,1,2", "{a},{b},{r}"),
    "write.csv": ('"","word1","word2","score"', '"{n}","{a}","{b}",{r}'),
    "write.csv2": ('"";"word1";"word2";"score"', '"{n}";"{a}";"{b}";{c}'),
    "write.table": ('"word1" "word2" "score"', '"{k}" "{a}" "{b}" {r}'),
    "write.table without names": ('"V1" "V2" "V3"', '"{n}" "{a}" "{b}" {r}'),
    "write.table with row names": ("word1\tword2\tscore", "p{n}\t{a}\t{b}\t{r}"),
    "savetxt": ("# word1 word2 score", "{a} {b} {r}"),
    "quoted decimal commas": ("Wort 1,Wort 2,Wert", '{a},{b},"{c}"'),
    "spaces and decimal commas": ("word1 word2 sd mean", "{a} {b} 0,5 {c}"),
    "other titles": ("cue\tvalue\ttarget\tsd", "{a}\t{r}\t{b}\t0.{k}"),
    "numbered titles": ("cue,response,cos2,freq1", "{a},{b},{r},{k}"),
    "caption": ("Our ratings,,\n,,\nleft,right,rating", "{a},{b},{r}"),
    "notes": ("#,note,word1,word2,score", '{n},"so; so;\nsaid ""x"", then",{a},{b},{r}'),
    "empty cells": ("word1,word2,note,age,score", "{a},{b},,{k},{r}"),
    "raters before the mean": ("word1,word2,rating1,rating2,mean", "{a},{b},{k},{n},{r}"),
    "SimLex": (
        "word1\tword2\tPOS\tSimLex999\tconc(w1)\tconc(w2)\tSimAssoc333\tSD(SimLex)",
        "{a}\t{b}\tN\t{r}\t2.7\t{k}\t1\t0.4",
    ),
    "WordSim": ("Word 1,Word 2,Human (mean),1,2", "{a},{b},{r},{k},{n}"),
    "WordSim with spaces": ("Word 1 Word 2 Human (mean)", "{a} {b} {r}"),
    "rare words": ("", "{a}\t{b}\t{r}\t0\t10\t{k}\t7"),
    "SimVerb": ("", "{a}\t{b}\tV\t{r}\tSYNONYMS"),
    "vecto": (",similarity,word1,word2,relation", "{n},{r},{a},{b},synonyms"),
}
ANALOGY_LAYOUTS = {
    "plain": ("", "{0} {1} {2} {3}"),
    "titles": ("word1,word2,word3,word4", "{0},{1},{2},{3}"),
    "another stem": ("q1,q2,q3,q4,difficulty", "{0},{1},{2},{3},0.5"),
    "letters": ("a\tb\tc\td", "{0}\t{1}\t{2}\t{3}"),
    "stars": ("a,a*,b,b*", "{0},{1},{2},{3}"),
    "answer first": ("answer;a;b;c;difficulty", "{3};{0};{1};{2};0,5"),
    "id without titles": ("", "{n},{0},{1},{2},{3}"),
    "pandas without names": (",0,1,2,3", "{n},{0},{1},{2},{3}"),
    "write.table": ('"V1" "V2" "V3" "V4"', '"{n}" "{0}" "{1}" "{2}" "{3}"'),
}
VOCAB_FILES = [
    '"the","1200"\n",","2.5"\n"""","1"\n',
    '",1200\n,,2.5\n",1\n',
    "the, 1200\nroute 66, 2.5\n;, 1\n",
    '"","word","count"\n"1","the",1200\n"2","of",2.5\n"3","a",1\n',
    '"word";"freq"\n"the";1200\n"of";2,5\n"a";1\n',
    '"word" "n"\n"1" "the" 1200\n"2" "of" 2.5\n"3" "a" 1\n',
    "word,count,rank\nthe,1200,1\nof,2.5,2\na,1,3\n,,\n",
    "the\t1200\n,\t2.5\na\t1\n",
    "1200\n2.5\n1\n",
]


def pairs_as(titles, row):
    rows = zip(PAIRS.words, PAIRS.ratings, [8, 3, 5], strict=True)
    lines = (
        row.format(a=a, b=b, r=r, c=str(r).replace(".", ","), n=n, k=k)
        for n, ((a, b), r, k) in enumerate(rows, 1)
    )
    return "\n".join([titles, *lines])


def analogies_as(titles, row):
    return "\n".join([titles, *(row.format(*words, n=n) for n, words in enumerate(ANALOGIES))])
