"""The disk cache only ever saves time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from deg.runtime.cache import cached_bytes, cached_file


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("it was built again")


def test_an_entry_is_built_once_for_its_key(folder):
    assert cached_bytes(["ab", "c"], lambda: b"first") == b"first"
    assert cached_bytes(["ab", "c"], never) == b"first"
    assert cached_bytes(["a", "bc"], lambda: b"second") == b"second"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    path = cached_file(["key"], ".py", lambda: b"x = 1\n")
    for file in folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert cached_file(["key"], ".py", lambda: b"x = 2\n") == path
    assert (path.suffix, path.read_bytes()) == (".py", b"x = 2\n")
    assert cached_bytes(["key"], never) == b"x = 2\n"


def test_a_folder_that_cannot_be_written_stops_nothing(folder):
    folder.write_text("a file is in the way")
    assert cached_bytes(["key"], lambda: b"content") == b"content"
    assert cached_file(["key"], ".py", lambda: b"content").read_bytes() == b"content"


def test_a_failed_build_leaves_no_entry(folder):
    with pytest.raises(AssertionError):
        cached_bytes(["key"], never)
    assert cached_bytes(["key"], lambda: b"content") == b"content"


def test_racing_writers_never_show_part_of_a_file(folder):
    content = bytes(range(256)) * 2000
    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(lambda n: cached_file([str(n // 8)], ".spv", lambda: content).read_bytes(), range(64))
        assert set(seen) == {content}
    assert not list(folder.glob("*.partial"))
