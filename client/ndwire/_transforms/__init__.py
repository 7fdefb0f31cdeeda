"""Functions that transform functions, `program` and `grad`, and the trees of their arguments."""
