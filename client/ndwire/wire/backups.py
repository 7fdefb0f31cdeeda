"""What the client that writes a backup and the server that starts on it agree on."""

from pathlib import Path

MARKER = "ndwire-format"
"""The file that has a data directory's format version."""
UNFINISHED = b"unfinished backup\n"
"""What that file has until a backup is whole. No release takes it for a version."""


def is_unfinished_backup(folder: Path) -> bool:
    return (folder / MARKER).is_file() and (folder / MARKER).read_bytes() == UNFINISHED
