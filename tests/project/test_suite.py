"""The suite's own lists stay true."""


def test_every_slow_pattern_matches_a_test(unmatched_slow_patterns):
    assert not unmatched_slow_patterns
