"""Functions and models that a server keeps under names: publishing them, and calling them."""
