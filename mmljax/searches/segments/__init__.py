"""`segment`: the division of a series into segments that has the shortest message."""
