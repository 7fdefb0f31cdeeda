"""Code that the tests share: real servers and clusters, references, and the table of ops."""
