from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpuanom

OUR_TAGS = """html head meta title style body main h1 h2 h3 p a b br nav div span small section header footer code
table tr th td figure figcaption svg line rect text polyline circle colgroup col"""


def readings(rng, count=4000):
    """Columns that tests may spoil in place."""
    return {
        "temp": rng.normal(20, 4, count),
        "speed": rng.lognormal(2, 0.4, count),
        "level": rng.normal(0, 1, count),
        "volts": rng.normal(400, 4, count),
    }


def write(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def job(tmp_path, columns=None, /, **options):
    """Scores `columns`, or else what is already in tmp_path/in."""
    if columns is not None:
        write(tmp_path / "in" / "data.parquet", columns)
    return gpuanom.score(tmp_path / "in", tmp_path / "out", overwrite=True, **{"device": "cpu"} | options)


def by_row(result):
    return {row["source_row"]: row for row in result.top.to_pylist()}


class Page(HTMLParser):
    """A job's report as a browser would take it."""

    def __init__(self, result):
        super().__init__()
        self.tags, self.attributes, self._texts = set(), [], []
        self.source = (result.folder / "report.html").read().decode()
        self.feed(self.source)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]

    def check(self):
        """No script, nothing to fetch, no dead link, and every bar inside its chart."""
        assert self.tags <= set(OUR_TAGS.split())
        assert not [name for name, _ in self.attributes if name.startswith("on") or name in ("src", "style")]
        assert "url(" not in self.source.partition("</style>")[0]
        assert set(self.values("href")) <= {f"#{name}" for name in self.values("id")}
        places = np.array(self.values("x", "y", "x1", "x2", "y1", "y2", "width", "height"), float)
        places = np.append(
            places, np.array(" ".join(self.values("points", "cx", "cy")).replace(",", " ").split(), float)
        )
        assert ((places >= 0) & (places <= 1040)).all()
        return self
