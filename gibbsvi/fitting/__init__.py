"""One posterior on one data set, and its certificate."""
