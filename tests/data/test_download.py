import hashlib
import io
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfmgpu
from tests.data.corpora import tar_of, zip_of
from tfmgpu.data.archives import unpack
from tfmgpu.data.download import download

CONTENT = random.Random(0).randbytes(5000)
FILES = {"a/x.en": b"one\n", "a/x.it": b"uno\n", "README": b"hello"}


def visible(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_several_at_once_fetch_once(server, tmp_path):
    server.files["a.bin?raw=1"] = CONTENT
    url, sha256 = f"{server.url}/a.bin?raw=1", hashlib.sha256(CONTENT).hexdigest()
    with ThreadPoolExecutor(3) as pool:
        paths = set(pool.map(lambda _: download(url, tmp_path, sha256=sha256), range(3)))
    assert paths == {tmp_path / "a.bin"}
    assert visible(tmp_path) == {"a.bin": CONTENT}
    assert len(server.requests) == 1
    (tmp_path / "usual").touch()
    assert (tmp_path / "a.bin").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_broken_connection_is_tried_again_and_leaves_no_part(server, tmp_path):
    server.files["a"], server.breaks_at = CONTENT, [1000] * 5
    with pytest.raises(tfmgpu.Error, match="Cannot download"):
        download(f"{server.url}/a", tmp_path)
    assert not visible(tmp_path)
    download(f"{server.url}/a", tmp_path)
    assert visible(tmp_path) == {"a": CONTENT}


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "404"), ("page.tgz", "a web page"), ("a", "SHA256")]
)
def test_a_wrong_file_is_not_kept(name, message, server, tmp_path):
    server.files |= {"a": CONTENT, "page.tgz": b"<!DOCTYPE html><p>Moved"}
    with pytest.raises(tfmgpu.Error, match=message):
        download(f"{server.url}/{name}", tmp_path, sha256="0" * 64)
    assert not visible(tmp_path)


def test_offline_the_error_says_where_to_put_the_file(no_network, tmp_path):
    with pytest.raises(tfmgpu.Error, match=f"no network.*save it as {tmp_path}/b"):
        download("https://corpus.invalid/a", tmp_path, "b")
    (tmp_path / "b").touch()
    assert download("https://corpus.invalid/a", tmp_path, "b") == tmp_path / "b"


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_only_the_wanted_files_are_unpacked_and_none_is_replaced(pack, tmp_path):
    (archive := tmp_path / "archive").write_bytes(pack({f"./{n}": c for n, c in FILES.items()}))
    folder = tmp_path / "tmp"
    assert unpack(archive, folder, ["a/*.en"]) == [folder / "a/x.en"]
    with pytest.raises(tfmgpu.Error, match="no file x.en; it holds a/x.en, a/x.it, README"):
        unpack(archive, folder, ["x.en"])
    (folder / "README").write_bytes(b"mine")
    with pytest.raises(tfmgpu.Error, match="Move it away"):
        unpack(archive, folder)
    assert visible(folder) == {"a/x.en": b"one\n", "README": b"mine"}


@pytest.mark.parametrize("pack", [tar_of, zip_of])
@pytest.mark.parametrize("name", ["../out", "a/../../out", "{}/out"])
def test_an_archive_cannot_write_outside_the_folder(pack, name, tmp_path):
    (archive := tmp_path / "archive").write_bytes(pack(FILES | {name.format(tmp_path): b"!"}))
    with pytest.raises(tfmgpu.Error, match="outside the folder"):
        unpack(archive, tmp_path / "tmp")
    assert list(visible(tmp_path)) == ["archive"]


def test_links_are_never_made(tmp_path):
    with tarfile.open(tmp_path / "archive", "w") as tar:
        for name, target in [("x", ""), ("up", ".."), ("up/out", ""), ("same", "x")]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE if target else tarfile.REGTYPE, target
            member.size = 0 if target else 1
            tar.addfile(member, io.BytesIO(b"!"))
    unpack(tmp_path / "archive", tmp_path / "tmp")
    assert sorted(visible(tmp_path)) == ["archive", "tmp/same", "tmp/up/out", "tmp/x"]
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_a_damaged_archive_leaves_nothing(pack, tmp_path):
    whole = pack(FILES | {"big": CONTENT})
    for damaged in whole[:-600], whole[:2000] + b"!!" + whole[2002:]:
        (tmp_path / "archive").write_bytes(damaged)
        with pytest.raises(tfmgpu.Error, match="is damaged.*Replace it"):
            unpack(tmp_path / "archive", tmp_path / "tmp")
        assert not visible(tmp_path / "tmp")


def test_a_file_that_is_no_archive_is_not_called_damaged(tmp_path):
    (tmp_path / "labels.csv").write_text("PK,label\na.png,cat\n")
    with pytest.raises(tfmgpu.Error, match="labels.csv is not a tar or zip archive") as caught:
        unpack(tmp_path / "labels.csv", tmp_path / "tmp")
    assert "delete" not in str(caught.value).lower()
