"""The formats of tensor files, and what to say of a file that is something else."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePath

from safetensors import SafetensorError

from ndwire._formats.paths import FileChanged, FilePath, LocalPath, read_bytes
from ndwire.errors import Error, error, quote

ARCHIVES = (".npz", ".safetensors")
BINARY = (".npy", *ARCHIVES)
FORMATS = (*BINARY, ".json")
ZARR = ".zarr"
UNSUPPORTED = (
    *(".bin", ".ckpt", ".gguf", ".h5", ".hdf5", ".joblib", ".keras", ".mat", ".msgpack", ".onnx"),
    *(".parquet", ".pickle", ".pkl", ".pt", ".pth"),
)
"""Suffixes of files that hold tensors in formats that are not read."""

TRUNCATED = "it is truncated, as an incomplete download is; copy or download it again"
CONVERT_TORCH = "load it with torch.load, and save its tensors with safetensors.torch.save_file"

_FILE_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    MemoryError,
    OverflowError,
    # Python's zipfile has it for a password and for an unknown compression.
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    SafetensorError,
)
_HEAD_BYTES = 1024
_NEVER = "pickled Python objects, which are never loaded"
_SAVE = "and save its arrays with numpy.savez"
_TORCH = f"it is a PyTorch checkpoint, so it holds {_NEVER}; if you trust it, {CONVERT_TORCH}"
_PICKLE = f"it holds {_NEVER}; if you trust it, load it with pickle or joblib, {_SAVE}"

_OWN_SIGNATURES = {
    ".npy": rb"\x93NUMPY",
    ".npz": rb"PK\x03\x04.{26}[^\0]*?\.npy",
    ".safetensors": rb".{4}\0{4}\{",
}
# The first that fits the start of a file says what it is.
_SIGNATURES = {
    rb"version https://\S*(git-lfs|hawser)": "it is a Git LFS pointer, not the file itself; "
    "run `git lfs pull` in its repository",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|\?xml)": "it is an HTML or XML page, "
    "as a failed download leaves; download it again, from the link to the raw file",
    rb"PK\x03\x04.{26}[^\0]*/data(\.pkl|/\d)|\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46": _TORCH,
    rb"PK\x03\x04.{40}": f"it is a zip archive, but not NumPy's; unpack it, or load it {_SAVE}",
    rb"\x80[\x02-\x05]|c[\w.]+\n\w+\n|\([dl]p\d+\n|\}q\0|\]q\0": _PICKLE,
    rb"MATLAB 7\.3": f"it is a MATLAB 7.3 file; load it with h5py, {_SAVE}",
    rb"MATLAB": f"it is a MATLAB file; load it with scipy.io.loadmat, {_SAVE}",
    rb"\x89HDF": f"it is an HDF5 file; load it with h5py, {_SAVE}",
    rb"GGUF": "it is a GGUF model; use the model's .safetensors files, or load it with "
    f"gguf.GGUFReader, {_SAVE}",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": "it is an ONNX model; convert its "
    "initializers with onnx.numpy_helper.to_array, and save them with numpy.savez",
    rb"PAR1": f"it is a Parquet table; load it with pyarrow or pandas, {_SAVE}",
    rb"ARROW1": f"it is an Arrow table; load it with pyarrow or pandas, {_SAVE}",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it first, with gunzip",
    rb"BZh\d": "it is compressed with bzip2; unpack it first, with bunzip2",
    rb"\xfd7zXZ": "it is compressed with xz; unpack it first, with unxz",
    rb"\x28\xb5\x2f\xfd": "it is compressed with Zstandard; unpack it first, with unzstd",
    rb"\x78[\x01\x5e\x9c\xda]": "it is compressed with zlib, as joblib does to its pickles; "
    f"if you trust it, load it with joblib, {_SAVE}",
    rb".{257}ustar": "it is a tar archive; unpack it first",
    rb"\Z": "it is empty; copy or download it again",
}


def suffix_of(name: str) -> str:
    """Gives a file name's last suffix, in lower case."""
    dot = name.rfind(".")
    return name[dot:].lower() if 0 < dot < len(name) - 1 else ""


def format_of(path: FilePath | PurePath) -> str:
    return suffix_of(path.name)


def looks_like_tensors(name: str) -> bool:
    """Returns whether a name suggests tensors, as `a.pt`, `a.npy.gz` or `a.safetensors.part` do."""
    return suffix_of(name) in UNSUPPORTED or suffix_of(name.rpartition(".")[0]) in BINARY


def identify(path: FilePath) -> str | None:
    """Diagnoses a file that is not what its suffix says, from its first bytes.

    Returns what the file is and what to do with it, or None if nothing is known to be wrong.
    """
    head = None
    with suppress(OSError, ValueError, Error):
        if isinstance(path, LocalPath) and path.path.is_symlink() and not path.path.exists():
            return f"it links to {str(path.path.readlink())!r}, which is missing; download it again"
        with closing(path.open()) as file:
            head = read_bytes(file, 0, _HEAD_BYTES)
    if head is None:
        return None
    for suffix, signature in _OWN_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            if suffix == format_of(path):
                return None
            return f"it is a {suffix} file under another name; rename it to end in {suffix}"
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return advice
    if format_of(path) != ".json" and not re.search(rb"[\0-\x08\x0e-\x1f]", head):
        return (
            f"it is text that starts with {quote(head[:40].decode(errors='replace'))}; "
            "download it again if that is an error, or convert a table of numbers with "
            "numpy.loadtxt and numpy.save"
        )
    return None


@contextmanager
def file_errors(verb: str, path: FilePath | Path) -> Iterator[None]:
    """Turns a failure to read or write a file into one line that names the file and the cause."""
    try:
        yield
    except Error:
        raise
    except FileChanged as cause:
        raise error("FILE_CHANGED", f"cannot {verb} {str(path)!r}: {cause}") from None
    except _FILE_ERRORS as cause:
        why = getattr(cause, "strerror", None) or str(cause)
        if isinstance(cause, zipfile.BadZipFile | zlib.error):
            why = f"it is damaged ({why}); copy or download it again"
        if verb == "read":
            why = identify(LocalPath(path) if isinstance(path, Path) else path) or why
        raise error("BAD_FILE", f"cannot {verb} {str(path)!r}: {' '.join(why.split())}") from None
