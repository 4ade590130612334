"""UUIDs, which some writers store as 16 bytes and others as text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

UUID_PATTERN = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
BINARY_TYPES = pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(16)  # Polars reads UUIDs as plain bytes.


def as_uuids(values: pa.Array) -> pa.Array:
    """From values of 16 bytes in any binary type."""
    return values if values.type == pa.uuid() else values.cast(pa.large_binary()).cast(pa.binary(16)).cast(pa.uuid())


def uuids_as_text(uuids: pa.Array) -> pa.Array:
    """In lower case, with hyphens, from values of 16 bytes in any binary type."""
    stored = as_uuids(uuids).storage
    data = memoryview(stored.buffers()[1] or b"")[16 * stored.offset :][: 16 * len(stored)]
    digits = np.frombuffer(data.hex().encode(), np.uint8).reshape(-1, 32)
    spelled = pa.py_buffer(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    texts = pa.Array.from_buffers(pa.binary(36), len(stored), [None, spelled]).cast(pa.large_string())
    return pc.if_else(stored.is_valid(), texts, None)


def uuids_as_bytes(texts: pa.Array) -> pa.Array:
    """The 16 bytes of each text that spells a UUID. Any other text stays as it is."""
    is_uuid = pc.match_substring_regex(texts, UUID_PATTERN, ignore_case=True).fill_null(False)
    spelled = texts.filter(is_uuid)
    data = bytes.fromhex("".join(spelled.to_pylist()).replace("-", ""))
    parsed = pa.Array.from_buffers(pa.binary(16), len(spelled), [None, pa.py_buffer(data)])
    return pc.replace_with_mask(texts.cast(pa.large_binary()), is_uuid, parsed.cast(pa.large_binary()))
