"""Zarr over HTTP, from a server of our own on the loopback interface."""

import base64
import os
import pickle
import re
import shutil
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
import zarr
from monai.data import DataLoader, Dataset

import monai_fgbg as ours
from monai_fgbg._core.urls import without_secrets
from tests.helpers.commands import check_one, sample
from tests.helpers.files import FILES, ZARR_FORMATS, assert_conforms

pytestmark = pytest.mark.skipif(3 not in ZARR_FORMATS, reason="URLs need zarr 3")

NOISE = np.random.default_rng(0).integers(1, 255, (64, 64), np.uint8)


class Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        server, (name, _, query) = self.server, self.path.partition("?")
        path, login = server.folder / name.lstrip("/"), base64.b64decode(self.headers.get("Authorization", "")[6:])
        server.requests.append(self.path)
        fault = server.fault if "/c/" in self.path or server.fault == 503 else None
        if server.is_locked and login != b"ann:s3cret" and query != "user=ann&token=s3cret%2B":
            fault = 401
        if fault == "stall":
            server.done.wait(20)
        status = fault if isinstance(fault, int) else 200 if path.is_file() else 404
        data = path.read_bytes() if status == 200 else b""
        if (
            status == 200
            and fault != "no ranges"
            and (span := re.match(r"bytes=(\d*)-(\d*)", self.headers["Range"] or ""))
        ):
            status, data = 206, data[int(span[1]) : int(span[2]) + 1] if span[1] else data[-int(span[2]) :]
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.close_connection = fault == "hang up"
        self.wfile.write(data[:-9] if self.close_connection else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Files)
    server.folder, server.fault, server.requests, server.done = tmp_path, None, [], threading.Event()
    server.is_locked = False
    server.url = f"http://127.0.0.1:{server.server_port}/a.zarr"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.done.set()
    server.shutdown()
    server.server_close()


def serve_noise(server, **layout):
    compressors = zarr.codecs.BloscCodec()
    zarr.create_array(server.folder / "a.zarr", data=NOISE, chunks=(16, 16), compressors=compressors, **layout)
    return ours.Volume(server.url)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zarr 2", "ome-zarr on 3"])
def test_it_conforms(server, name):
    _, options, expected = FILES[name](server.folder)
    assert_conforms(server.url, options, expected)


def test_only_the_chunks_of_a_patch_are_requested(server):
    volume = serve_noise(server)
    volume.load()
    server.requests.clear()
    np.testing.assert_array_equal(ours.CropByROI([20, 10, 30, 20])(volume)[0][0], NOISE[20:30, 10:20])
    assert sorted(server.requests) == ["/a.zarr/c/1/0", "/a.zarr/c/1/1"]


@pytest.mark.parametrize("fault", [500, 503, 403, "stall", "hang up"])
def test_a_failure_is_never_an_empty_chunk(server, fault, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"timeout": 0.5 if fault == "stall" else 30})
    volume = serve_noise(server)
    server.fault = fault
    with pytest.raises(OSError, match=server.url):
        ours.CropByROI([0, 0, 9, 9])(volume)
    server.fault = None
    np.testing.assert_array_equal(volume.load()[0], NOISE)


def test_a_missing_chunk_is_empty_but_a_missing_array_is_an_error(server):
    volume = serve_noise(server)
    os.remove(server.folder / "a.zarr/c/0/0")
    assert volume.load().count_nonzero() == 64 * 64 - 16 * 16
    os.truncate(server.folder / "a.zarr/c/1/1", 200)
    with pytest.raises(OSError, match="c/1/1 is truncated"):
        volume.load()
    shutil.rmtree(server.folder / "a.zarr")
    for use in (volume.load, lambda: ours.Volume(server.url)):
        with pytest.raises(OSError, match=server.url):
            use()


def test_shards_need_ranges(server):
    volume, crop = serve_noise(server, shards=(64, 64)), ours.CropByROI([20, 10, 30, 20])
    np.testing.assert_array_equal(crop(volume)[0][0], NOISE[20:30, 10:20])
    server.fault = "no ranges"
    with pytest.raises(OSError, match="ranges"):
        crop(volume)


@pytest.mark.slow
def test_threads_and_forked_workers(server):
    volume = serve_noise(server)
    with ThreadPoolExecutor(4) as pool:
        loads = [each[0] for each in pool.map(ours.Volume.load, [volume] * 8)]
    loads += [batch[0, 0] for batch in DataLoader(Dataset([volume] * 8, ours.Volume.load), num_workers=2, timeout=60)]
    np.testing.assert_array_equal(np.stack([*loads, volume.load()[0]]), [NOISE] * 17)


def test_the_commands_and_other_formats(server, capsys):
    serve_noise(server)
    case = check_one(capsys, server.folder, server.url, server.url)
    assert (case["images"], case["shape"], case["errors"]) == ([server.url], [64, 64], [])
    with pytest.raises(OSError, match="only Zarr is read from a URL"):
        ours.Volume(server.url.replace("zarr", "nii"))


@pytest.fixture(params=["http://ann:s3cret@{}", "http://{}?user=ann&token=s3cret%2B"])
def secret_url(request, server):
    serve_noise(server)
    server.is_locked = True
    return request.param.format(server.url.removeprefix("http://"))


@pytest.mark.slow
def test_secrets_are_sent_and_never_shown(server, secret_url, capsys):
    with pytest.raises(OSError, match="401"):
        ours.Volume(server.url)
    volume = pickle.loads(pickle.dumps(ours.Volume(secret_url)))
    np.testing.assert_array_equal(volume.load()[0], NOISE)
    assert volume.meta["filename_or_obj"] == server.url
    shown = [repr(volume), check_one(capsys, server.folder, secret_url, secret_url)]
    assert shown[1]["shape"] == [64, 64]
    assert sample(server.folder / "out", label=secret_url) == 0
    server.fault = 503
    for use in (volume.load, lambda: ours.Volume(secret_url), lambda: ours.Volume([secret_url, None])):
        with pytest.raises((OSError, TypeError), match=server.url) as caught:
            use()
        shown += traceback.format_exception(caught.value)
    assert "s3cret" not in str([shown, capsys.readouterr(), check_one(capsys, server.folder, secret_url, None)])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ftp://a:b/c@host:21/y.zarr?k=v", "ftp://host:21/y.zarr"),
        ("['s3://key:a@b@host/x', 'http://host:80/x@1?t=a@b'].", "['s3://host/x', 'http://host:80/x@1']."),
        ("Is /a@b/c?d there?", "Is /a@b/c?d there?"),
    ],
)
def test_secrets_are_found_in_text(text, shown):
    assert without_secrets(text) == shown
