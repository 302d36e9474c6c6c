import numpy as np

from mmljax.core.mixture.starts import Partitions, are_new

GROUPS = [0, 0, 1, 1, 2, 2]


def test_a_partition_is_new_unless_it_has_the_groups_of_an_earlier_one():
    renamed = [2, 2, 0, 0, 1, 1]
    moved = [0, 0, 1, 2, 2, 2]
    merged = [0, 0, 1, 1, 1, 1]
    labels = np.array([[GROUPS, renamed, moved, merged, moved], [merged, GROUPS, GROUPS, merged, moved]])
    is_new = are_new(Partitions(labels, np.ones((2, 6))), k=3, count=5)
    assert is_new.tolist() == [[True, False, True, True, False], [True, True, False, False, True]]


def test_a_row_of_hardly_any_weight_makes_no_difference():
    labels = np.array([[GROUPS, [0, 0, 1, 1, 2, 0]]] * 3)
    weights = np.ones((3, 6))
    weights[:, -1] = [0, 1e-6, 0.1]
    assert are_new(Partitions(labels, weights), k=3, count=2)[:, 1].tolist() == [False, False, True]
