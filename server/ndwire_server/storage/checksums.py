"""A blob's checksum: the CRC-32 of its dtype and shape, and then of its bytes."""

import zlib
from functools import cache

from ndwire.ops.spec import Spec

# As in zlib, a polynomial's lowest power is its highest bit.
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


def spec_checksum(spec: Spec) -> int:
    """The CRC-32 of a dtype and shape, from which a blob's goes on over its bytes."""
    return zlib.crc32(f"{spec.dtype}{list(spec.shape)}".encode())


def toggle_spec(checksum: int, spec: Spec) -> int:
    """Turns the CRC-32 of a tensor's bytes alone into its blob's checksum, or the reverse.

    It reads no bytes. A CRC is linear, so the part that the dtype and shape give it is their own
    CRC, times x to the power of the number of bits that follow.
    """
    part, count = spec_checksum(spec), spec.nbytes
    for bit in range(count.bit_length()):
        if count >> bit & 1:
            part = _multiply(part, _power(bit))
    return checksum ^ part


@cache
def _power(bit: int) -> int:
    """x to the power of the number of bits in 2 ** `bit` bytes."""
    return _multiply(_power(bit - 1), _power(bit - 1)) if bit else _ONE >> 8


def _multiply(a: int, b: int) -> int:
    """Multiplies two polynomials, modulo CRC-32's."""
    product = 0
    for bit in range(32):
        if a & _ONE >> bit:
            product ^= b
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product
