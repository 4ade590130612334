"""The numbers that checking a CSV file has parsed, kept so that a job need not parse them again."""

import pyarrow as pa
import pyarrow.compute as pc

from gpuanom.sources.listing import SourceFile

MOST_KEPT_BYTES = 1 << 28  # for all of an input's files together, so that memory stays flat


class KeptNumbers:
    """They stay in this process. A Dask worker parses the files that it is given."""

    def __init__(self) -> None:
        self._offered_bytes = 0
        self._by_file: dict[str, dict[str, pa.Array]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return KeptNumbers, ()

    def has_room_for(self, numbers: pa.Array) -> bool:
        """Counts `numbers` as kept, whatever the answer. Blanks take as much room as numbers once they have a type."""
        self._offered_bytes += 8 * len(numbers)
        return self._offered_bytes <= MOST_KEPT_BYTES

    def withdraw(self, count: int) -> None:
        """Free the room of this many values that were offered, and will not be kept after all."""
        self._offered_bytes -= 8 * count

    def keep(self, file: SourceFile, name: str, parts: list[pa.Array], kind: pa.DataType) -> None:
        """`parts` together have a value for each of the file's rows, empty ones included."""
        numbers = pa.concat_arrays(parts)
        if kind == pa.float64() or (kind == pa.int64() and pc.max(pc.abs(numbers)).as_py() < 2**53):
            self._by_file.setdefault(file.location.path, {})[name] = numbers.cast(kind)

    def of(self, file: SourceFile) -> dict[str, pa.Array]:
        return self._by_file.get(file.location.path, {})
