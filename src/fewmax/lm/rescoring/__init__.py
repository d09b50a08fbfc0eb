"""Choose among a recogniser's or a translator's hypotheses. Nothing here imports torch."""
