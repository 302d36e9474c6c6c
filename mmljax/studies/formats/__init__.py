"""The files in which a stored study keeps its chunks: a module for each version of the format."""
