"""Reads tensors from files, for the command and for the server's mounts. Nothing is unpickled.

`paths.py` says what a place of files must offer. `files.py` lists a file's tensors from its header,
each as an `Entry` that reads its rows. `selection.py` finds the tensors that fit some globs.
"""
