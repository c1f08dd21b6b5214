"""`shardwise doctor`."""

import threading
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks import ONE_MODE, on_ranks

from shardwise.channel import NoSharedMemory
from shardwise.cli import main
from shardwise.doctor.findings import Level
from shardwise.doctor.machine import check_machine
from shardwise.doctor.ranks import check_rank
from shardwise.doctor.versions import NEEDS, check_versions


def troubles(findings):
    return {each.topic: each for each in findings if each.level is not Level.OK}


@pytest.mark.usefixtures("quick_starts")
def test_a_sound_machine_passes(capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert all(f"ok      {topic}" in said for topic in ("torch", "collective", "shared memory", "sharded step"))


def test_it_asks_for_the_versions_that_the_package_does():
    declared = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    assert [need for need in NEEDS if f'"{need.requirement}"' not in declared] == []


def test_a_wrong_or_missing_package_gets_its_command():
    def version(name):
        if name == "peft":
            raise metadata.PackageNotFoundError
        return {"torch": "2.9.1+cu126", "transformers": "6.0.0.dev0"}.get(name) or real(name)

    real = metadata.version
    with mock.patch.object(metadata, "version", version):
        found = troubles(check_versions())
    assert (found["torch"].level, found["torch"].fix) == (Level.PROBLEM, "pip install 'torch>=2.11,<2.17'")
    assert found["transformers"].level is found["peft"].level is Level.NOTE


def test_old_gpus_a_small_shm_and_a_bad_setting_are_found(monkeypatch):
    gpus = [SimpleNamespace(name="GPU", total_memory=2**34, major=major, minor=0) for major in (6, 12)]
    answers = {"is_available": True, "device_count": 2, "get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr("shardwise._compiler.missing_compiler", lambda device: None)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=2**26 if path == "/dev/shm" else 2**40))
    monkeypatch.setenv("SHARDWISE_TRANSPORT", "pigeon")
    found = troubles(check_machine())
    assert "no kernels" in found["GPU 0"].text and "GPU 1" not in found
    assert "--shm-size" in found["space"].fix and "pigeon" in found["settings"].text


@on_ranks(2, modes=ONE_MODE)
def test_a_wrong_sum_and_missing_shared_memory_are_found(rank):
    assert not troubles(check_rank())
    with (
        mock.patch("shardwise.doctor.ranks.open_mailbox", side_effect=NoSharedMemory("refused")),
        mock.patch("torch.distributed.all_reduce"),
    ):
        found = troubles(check_rank())
    assert "wrong sum" in found["collective"].text and "refused" in found["shared memory"].text


@pytest.mark.parametrize(
    ("flags", "complaint"), [(["--timeout", "0.1"], "no answer"), (["--ranks", "999"], "from 1 to")]
)
def test_ranks_that_cannot_start_or_hang_end_in_a_problem(monkeypatch, capsys, flags, complaint):
    if complaint == "no answer":
        monkeypatch.setattr("shardwise.doctor.ranks.launch", lambda *_, **__: threading.Event().wait(5) or [])
    assert main(["doctor", *flags]) == 1
    assert complaint in capsys.readouterr().out
