"""Recordings behind a URL: a local S3 server, and fsspec's own protocols."""

import json
import shutil

import fsspec
import pytest
import torch
from fsspec.registry import known_implementations
from harness import cli
from moto.server import ThreadedMotoServer

import opscope
from opscope.recording.errors import OpscopeError


@pytest.fixture
def job(tmp_path, record):
    """Twelve ranks, as copies of one real part."""
    folder = record(lambda: torch.zeros((), requires_grad=True).exp().mul(2), watch=".*exp").path
    for rank in range(1, 12):
        shutil.copytree(folder / "attempt-0.rank-0", folder / f"attempt-0.rank-{rank}")
    return folder


@pytest.fixture
def s3(monkeypatch, tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": variables["AWS_ENDPOINT_URL"]})
    files = fsspec.filesystem("s3")
    files.mkdir("bucket")
    yield files, variables
    files.clear_instance_cache()
    server.stop()


def test_a_recording_on_s3_reads_as_the_local_one_does(s3, record, monkeypatch):
    files, variables = s3
    local = record(lambda: torch.zeros((), requires_grad=True).log().mul(2).exp().log().item(), watch=".*mul")
    files.put(str(local.path), "bucket/runs/my run", recursive=True)
    remote = opscope.open("s3://bucket/runs")
    done = cli("why", "s3://bucket/runs/my run", "--json", env=variables)

    assert remote.path == "s3://bucket/runs/my run"
    assert (remote.why(), list(remote.tensors())) == (local.why(), list(local.tensors()))
    assert remote.sql("FROM tensors") == local.sql("FROM tensors")
    assert (done.returncode, json.loads(done.stdout)["origin"]["op"], done.stderr) == (3, "log", "")

    # Another process adds a run, while this one's file system remembers the old listing.
    newer = record(lambda: torch.ones(1).exp())
    fsspec.filesystem("s3", skip_instance_cache=True).put(str(newer.path), "bucket/runs/newer", recursive=True)
    assert opscope.open("s3://bucket/runs").path == "s3://bucket/runs/newer"
    with pytest.raises(OpscopeError, match=r"^s3://bucket/other does not exist$"):
        opscope.open("s3://bucket/other")
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)  # from now on the server checks keys
    files.invalidate_cache()
    with pytest.raises(OpscopeError, match=r"^cannot read s3://bucket/runs: access was refused"):
        opscope.open("s3://bucket/runs")


def test_only_what_a_query_needs_is_fetched_and_damage_and_growth_are_seen(job, tmp_path):
    files, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    files.put(str(job), root, recursive=True)
    files.pipe(files.ls(f"{root}/attempt-0.rank-7/events", detail=False)[0], b"cut")
    remote = opscope.open(f"memory://{root}")

    assert remote.value(remote.find(remote.sql("FROM sites WHERE op = 'exp'")["name"][0].as_py(), rank=3)) == 1
    assert remote.run_info().gaps == []
    assert {event.rank for event in remote.tensors()} == set(range(12)) - {7}
    assert [gap.partition(":")[0] for gap in remote.run_info().gaps] == ["rank 7"]
    files.put(str(job / "attempt-0.rank-0"), f"{root}/attempt-0.rank-12", recursive=True)
    assert (remote.update(), remote.run_info().ranks) == (True, list(range(13)))


def test_an_archive_opens_and_a_protocol_that_is_not_there_gets_one_line(job, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "job", "zip", job)
    absent = {"class": "absent_package.FileSystem", "err": "Install absent-package to reach it"}
    monkeypatch.setitem(known_implementations, "far", absent)

    assert (
        opscope.open(f"zip://::{archive}").why().summary.startswith("Healthy: no NaN or Inf did harm in 1 step on 12")
    )
    with pytest.raises(OpscopeError, match=r"^cannot read far://run: Install absent-package to reach it$"):
        opscope.open("far://run")
    with pytest.raises(OpscopeError, match=r"^cannot read nowhere://run: Protocol not known: nowhere$"):
        opscope.open("nowhere://run")
