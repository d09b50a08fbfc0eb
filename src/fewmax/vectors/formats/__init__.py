"""The files of word vectors: word2vec, GloVe, fastText, and fewmax's own."""
