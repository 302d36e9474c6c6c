"""`select_terms`: the search for the terms of a regression."""
