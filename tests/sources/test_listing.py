"""Every file of the input is listed exactly once, or listing stops and says why."""

import glob
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuanom.errors import InputError
from gpuanom.sources.listing import Request
from tests.sources.reading import names


def tree(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("x")
    return folder


@pytest.fixture(scope="module")
def forest(tmp_path_factory):
    return tree(tmp_path_factory.mktemp("forest"), "a/a/a.pq", "a/a/b", "a/b.pq", "ab/a/b/a.pq", "b/ab.pq", "b.pq")


@given(st.lists(st.sampled_from(["a", "b", "*", "**", "a*", "*.pq", "?", "[ab]"]), min_size=1, max_size=4))
def test_a_glob_finds_what_pythons_does(forest, parts):
    pattern = str(forest.joinpath(*parts))
    matches = [path for path in glob.glob(pattern, recursive=True) if os.path.exists(path)]
    expected = {path for path in matches if os.path.isfile(path)}
    expected |= {os.path.join(at, name) for path in matches for at, _, files in os.walk(path) for name in files}
    if expected:
        assert {file.location.path for file in Request(pattern).listing.files} == expected
    else:
        with pytest.raises(InputError, match="does not exist"):
            names(pattern)


@pytest.mark.parametrize("below", ["", "*", "*/*/*.pq", "**/*.pq", "y/d2"])
def test_an_unreadable_folder_is_named(below, tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):  # file modes would not stop the root user
        if str(path).endswith("d2"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    tree(tmp_path, "y/d1/a.pq", "y/d2/a.pq")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(InputError, match=r"Cannot list .*/y/d2: access is denied"):
        names(tmp_path / below)
    assert names(tmp_path / "*/*1/*") == ["y/d1/a.pq"]


def test_a_file_with_several_names_is_read_once_under_its_own(tmp_path):
    lake = tree(tmp_path / "lake", "d1/a", "d2/a", "_hidden/b")
    (lake / "a_latest").symlink_to("d2")
    (lake / "d1" / "copy").symlink_to("a")
    (lake / "shown").symlink_to("_hidden")
    for inputs in (lake, lake / "*", [lake / "a_latest", lake, lake / "d1" / "copy"]):
        assert names(inputs) == ["d1/a", "d2/a", "shown/b"]
    assert Request(lake).listing.skipped["a_latest/a"] == "the same file as d2/a"
    assert names(lake / "a_latest") == ["a"]


def test_a_broken_link_is_named(tmp_path):
    (tree(tmp_path, "d1/a") / "d2").symlink_to("unmounted")
    with pytest.raises(InputError, match="d2 is a link to something that does not exist"):
        names(tmp_path)


TABLES = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-5f2f8166-244c-4eae-ac36-384ecdec81fc.metadata.json",
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("path", ["db", "db/t", "db/t/data/k=1", "db/t/**/*.parquet", "db/*/data/*/*", "links"])
def test_a_table_is_recognised_from_any_path_inside(kind, path, tmp_path):
    table = tree(tmp_path / "db" / "t", TABLES[kind], "data/k=1/a.parquet", "data/k=1/b.parquet")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "day").symlink_to(table / "data" / "k=1")
    with pytest.raises(InputError, match=f"{kind} table {table},"):
        names(tmp_path / path)
    assert names(sorted(table.rglob("*.parquet"))) == ["a.parquet", "b.parquet"]


def test_neither_a_table_nearby_nor_a_folder_called_metadata_is_a_table(tmp_path):
    tree(tmp_path, f"t/{TABLES['Delta']}", "t/a.parquet", "plain/a.pq", "metadata/notes.metadata.json")
    assert names(tmp_path / "*/*.pq") == ["plain/a.pq"]
