"""Score vectors on sets of rated pairs and analogies, and read the files of those sets."""
