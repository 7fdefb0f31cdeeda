"""Published functions: their versions, their sources, and calls of them."""
