"""A reader for each file format that images come in."""
