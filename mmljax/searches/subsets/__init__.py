"""The lengths of many weighted subsets of a dataset's rows under one model, on which the searches sit."""
