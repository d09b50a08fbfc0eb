"""The parts that `Head` and `TwoTowerHead` are built from."""
