"""The surprise of a row's categories."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gpuanom.core.compiling import loop
from gpuanom.core.model_file import State
from gpuanom.core.text import percent
from gpuanom.core.typing import Array
from gpuanom.device.cache import DeviceCache
from gpuanom.device.launch import launch
from gpuanom.model.batch import MISSING_CODE, UNSEEN_CODE, Batch, EncodedRows, zeros
from gpuanom.model.columns import Columns
from gpuanom.model.reasons import Reason
from gpuanom.model.stages.base import Fitting, Stage, share_out
from gpuanom.model.surprise import Surprise


@dataclass(frozen=True)
class Rarity(Stage):
    name = "rarity"

    columns: Columns
    rarities: np.ndarray  # by code, one category after another
    surprise: Surprise
    n_rows: int
    _on_device: DeviceCache = field(default_factory=DeviceCache)

    @classmethod
    def fit(cls, sample: Batch, fitting: Fitting) -> Self | None:
        columns = fitting.columns
        if not columns.categories:
            return None
        sizes = (len(levels.keys) + 2 for levels in columns.levels)
        counts = [np.bincount(codes, minlength=size)[2:] for codes, size in zip(sample.codes, sizes, strict=True)]
        rarities, unaided = (np.concatenate([_rarities(own, less) for own in counts]) for less in (0, 1))
        # Every sampled row has made its own value a seen one. Counting each row again as if it were new tells the
        # curve how often a later row will bring an unseen value.
        places = sample.codes + _starts(columns)[:, None]
        surprise = Surprise.fit(np.concatenate([rarities[places].sum(axis=0), unaided[places].sum(axis=0)]), scale=1)
        stage = cls(columns, rarities, surprise, len(sample))
        stage.apply(sample)
        return stage

    def apply(self, batch: Batch) -> None:
        self.surprise.add(self._sums(batch), batch.score, batch.device)

    def explain(self, batch: Batch) -> None:
        rarities, starts = self._tables(batch)
        parts = rarities[batch.codes + starts[:, None]].T
        batch.contributions[:, len(self.columns.numbers) :] += share_out(
            self.surprise(self._sums(batch), batch.device), parts, batch.device
        )

    def describe(self, reason: Reason, rows: EncodedRows, row: int, kept_share: float) -> None:
        category = reason.index - len(self.columns.numbers)
        code = rows.codes[category, row] if category >= 0 else MISSING_CODE
        if code == UNSEEN_CODE:
            reason.context = "never seen"
        elif code != MISSING_CODE:
            share = self.columns.levels[category].counts[code - 2] / self.n_rows * kept_share
            reason.context = f"{percent(share)} of rows"

    def to_state(self) -> State:
        state = State.joined({"surprise": self.surprise})
        state.arrays["rarities"], state.values["n_rows"] = self.rarities, self.n_rows
        return state

    @classmethod
    def from_state(cls, state: State, columns: Columns) -> Self:
        rarities = np.array(state.array("rarities", "f8", (sum(len(own.keys) + 2 for own in columns.levels),)))
        return cls(columns, rarities, Surprise.from_state(state.part("surprise")), int(state.values["n_rows"]))

    def _tables(self, batch: Batch) -> tuple[Array, Array]:
        put = batch.device.put
        return self._on_device(batch.device, "tables", lambda: (put(self.rarities), put(_starts(self.columns))))

    def _sums(self, batch: Batch) -> Array:
        sums = zeros(len(batch), batch.device)
        launch(
            batch.device,
            sum_rarities,
            len(batch),
            batch.codes,
            len(batch.codes),
            *self._tables(batch),
            sums,
            grain=1 << 16,
        )
        return sums


def _starts(columns: Columns) -> np.ndarray:
    return np.cumsum([0] + [len(levels.keys) + 2 for levels in columns.levels[:-1]])


def _rarities(counts: np.ndarray, less: int) -> np.ndarray:
    """By code, how many times rarer than the median row's value each value is, as a logarithm.

    A value that is at least half as common, or that sampling alone could have made look rarer, has no rarity at all.
    Otherwise a column of equally common values would add its noise to every score. `less` comes off each count.
    """
    ordered = np.sort(counts)[::-1]
    ordinary = max(ordered[np.searchsorted(np.cumsum(ordered), counts.sum() / 2)] / 2, 1) if len(counts) else 1
    counts = np.append(0, np.maximum(counts - less, 0))
    return np.append(0, np.log(np.maximum(ordinary / (counts + 2 * np.sqrt(counts) + 0.5), 1)))


@loop
def sum_rarities(
    start: int, stop: int, codes: Array, categories: int, rarities: Array, starts: Array, sums: Array
) -> None:
    for category in range(categories):
        own, by_code = codes[category], rarities[starts[category] :]
        for row in range(np.uint64(start), np.uint64(stop)):
            sums[row] += by_code[np.uint32(own[row])]
