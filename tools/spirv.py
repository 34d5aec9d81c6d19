"""Reads and trims SPIR-V binaries."""

import struct
from collections.abc import Iterator

_HEADER_BYTES = 20
_OP_EXTENSION, _OP_EXECUTION_MODE, _OP_CAPABILITY = 10, 16, 17
_FLOAT64, _KERNEL_ATTRIBUTES, _MAX_WORKGROUP_SIZE = 10, 5892, 5893


def _instructions(binary: bytes) -> Iterator[tuple[int, tuple[int, ...], bytes]]:
    """The opcode, the operands and the bytes of each instruction."""
    position = _HEADER_BYTES
    while position < len(binary):
        opcode, words = struct.unpack_from("<HH", binary, position)
        yield (
            opcode,
            struct.unpack_from(f"<{words - 1}I", binary, position + 4),
            binary[position : position + 4 * words],
        )
        position += 4 * words


def needs_float64(binary: bytes) -> bool:
    return any((opcode, operands) == (_OP_CAPABILITY, (_FLOAT64,)) for opcode, operands, _ in _instructions(binary))


def uses_matrix_units(binary: bytes) -> bool:
    """Intel's Triton calls them by name, which differs between its releases."""
    return any(name in binary for name in (b"matrix_mad", b"MatrixMultiplyAccumulate", b".dpas"))


def without_kernel_attributes(binary: bytes) -> bytes:
    """Drops the hint of a largest work group. It changes no result, and the CPU runtime lacks its extension."""
    kept = [binary[:_HEADER_BYTES]]
    for opcode, operands, raw in _instructions(binary):
        is_hint = (
            (opcode == _OP_CAPABILITY and operands[0] == _KERNEL_ATTRIBUTES)
            or (opcode == _OP_EXECUTION_MODE and operands[1] == _MAX_WORKGROUP_SIZE)
            or (opcode == _OP_EXTENSION and b"SPV_INTEL_kernel_attributes" in raw)
        )
        if not is_hint:
            kept.append(raw)
    return b"".join(kept)
