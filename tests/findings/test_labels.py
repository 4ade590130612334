import numpy as np
import pyarrow as pa
import pytest

from gpuanom.findings.labels import row_labels
from tests.findings.helpers import job, readings


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ({}, "order_id = 21, user.id = 7, at = 1970-01-01 00:07:00"),
        ({"columns": "volts"}, "order_id = 21, user.id = 7, at = 1970-01-01 00:07:00"),
        ({"by": ["site", "hour(at)"]}, "site = south, order_id = 21, user.id = 7, at = 1970-01-01 00:07:00"),
        ({"keep": ["rank", "input_rank", "site"]}, "site = south, rank = 2, input_rank = 1"),
    ],
)
def test_a_row_is_named_by_its_kept_columns_or_else_its_identifiers_and_time(tmp_path, rng, options, label):
    count = np.arange(1000)
    columns = readings(rng, 1000) | {
        "site": ["north", "south"] * 500,
        "rank": count % 5,
        "input_rank": count % 3,
        "order_id": count * 3,
    }
    columns |= {"user": [{"id": at} for at in range(1000)], "at": pa.array(count * 60, pa.timestamp("s"))}
    columns["volts"][7] = 9000
    result = job(tmp_path, columns, **options)
    assert row_labels(result.top.slice(0, 1), result.manifest) == [label]


def test_a_table_of_measurements_has_no_labels(tmp_path, rng):
    result = job(tmp_path, readings(rng, 500), top=2)
    assert row_labels(result.top, result.manifest) == ["", ""]
