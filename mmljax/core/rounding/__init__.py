"""The likelihood of values that are known only to lie in an interval, as rounded ones are."""
