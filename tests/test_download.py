import hashlib
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnlib
from dnnlib import UserError, download
from tests.helpers import ROOT
from tests.model_helpers import serving

BODY = bytes(range(256)) * 40
DIGEST = hashlib.sha256(BODY).hexdigest()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache" / "downloads"


def test_a_file_is_fetched_once():
    with serving(BODY) as (url, requests):
        assert download.fetch(url, DIGEST[:8]).read_bytes() == BODY
        with dnnlib.util.open_url(url) as file:
            assert file.read() == BODY
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("response", "sha256", "cause"),
    [
        ({"body": BODY, "length": len(BODY) + 1}, None, "broke off"),
        ({"body": BODY, "status": 404}, None, "HTTP 404"),
        ({"body": b"\n<!DOCTYPE html><p>Quota exceeded"}, None, "web page"),
        ({"body": b""}, None, "sent nothing"),
        ({"body": BODY[:-1]}, DIGEST, "SHA-256"),
    ],
)
def test_a_broken_download_leaves_nothing(cache, response, sha256, cause):
    with serving(**response) as (url, _), pytest.raises(UserError, match=cause):
        download.fetch(url, sha256)
    assert list(cache.iterdir()) == []


@pytest.mark.parametrize("length", ["true", None])
def test_a_download_past_the_limit_is_refused(cache, monkeypatch, length):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 1000)
    monkeypatch.setattr(download, "CHUNK_BYTES", 512)
    with serving(BODY, length=length) as (url, _), pytest.raises(UserError, match="larger than"):
        download.fetch(url)
    assert list(cache.iterdir()) == []


def test_a_busy_server_is_asked_again():
    with serving(BODY, busy=1) as (url, requests):
        assert download.fetch(url, DIGEST).read_bytes() == BODY
    assert len(requests) == 2


def test_hub_files_follow_the_hubs_variables(tmp_path):
    def fetch(**variables):
        script = f"from dnnlib.download import *; print(fetch(hub_url('owner/model', 'weights'), {DIGEST!r}))"
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path / "hub")} | variables
        return subprocess.run(
            [sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True
        )

    with serving(BODY, busy=1, headers=[("ETag", "1" * 40), ("X-Repo-Commit", "2" * 40)]) as (url, requests):
        mirror = {"HF_ENDPOINT": url.removesuffix("/model.pkl")}
        assert "HF_HUB_OFFLINE is set" in fetch(**mirror, HF_HUB_OFFLINE="1").stderr and not requests
        fetched = (done := fetch(**mirror)).stdout
        assert str(tmp_path / "cache") in fetched, done.stderr
        assert requests[-1] == "/owner/model/resolve/main/weights"
        assert fetch(**mirror, HF_HUB_OFFLINE="1").stdout == fetched


def test_offline_the_message_says_where_the_file_goes(monkeypatch):
    def unreachable(*_, **__):
        raise download.requests.ConnectionError("many lines\nof detail")

    monkeypatch.setattr(download.requests.Session, "get", unreachable)
    url = "https://example.invalid/weights.pth"
    with pytest.raises(UserError, match="no connection") as caught:
        download.fetch(url, DIGEST)
    place = download.cache_path(url)
    assert url in str(caught.value) and str(caught.value).endswith(str(place))
    place.write_bytes(b"another file")
    with pytest.raises(UserError, match="is not the file"):
        download.fetch(url, DIGEST)
    place.write_bytes(BODY)
    assert download.fetch(url, DIGEST) == place


@settings(derandomize=True, database=None, deadline=None)
@given(st.text() | st.text("./%2eEfF\\?#", min_size=5))
def test_no_address_leads_out_of_the_cache(tail):
    path = download.cache_path(f"https://example.invalid/{tail}")
    assert path.resolve().parent == dnnlib.cache_dir("downloads").resolve()
    assert len(path.name.encode()) < 200


def test_open_url_opens_local_files(tmp_path):
    path = tmp_path / "a b.bin"
    path.write_bytes(BODY)
    for source in (path, str(path), path.as_uri()):
        with dnnlib.util.open_url(source) as file:
            assert file.read() == BODY


def test_dnnlib_needs_only_the_standard_library():
    subprocess.run([sys.executable, "-S", "-c", "import dnnlib; dnnlib.util.open_url"], cwd=ROOT, check=True)
