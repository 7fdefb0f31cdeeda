"""A blob's checksum: the CRC-32 of its dtype and shape, and then of its bytes."""

import zlib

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
    part, power, count = spec_checksum(spec), _ONE >> 8, spec.nbytes
    while count:
        if count & 1:
            part = _multiply(part, power)
        power, count = _multiply(power, power), count >> 1
    return checksum ^ part


def _multiply(a: int, b: int) -> int:
    """Multiplies two polynomials, modulo CRC-32's."""
    product = 0
    for bit in range(32):
        if a & _ONE >> bit:
            product ^= b
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product
