"""How `whale submit` names a config, its weights and the user's functions for the job."""

import json
from pathlib import Path

import pytest

from tests.api.samples import CONFIG
from whale.errors import InputError
from whale.remote import commands
from whale.service.training.request import RunRequest


class Recorder:
    url = "the service"

    def submit(self, body, archive, key):
        return body


def body_of(model, **options):
    return commands.submit(Recorder(), RunRequest(model=model, data="train.py:data", **options), None, None)


def test_a_folder_goes_with_its_weights_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch(), Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(CONFIG))
    assert body_of("base")["model"] == "base/config.json"
    assert body_of("hf://owner/name")["model"] == "hf://owner/name"
    Path("base/model.safetensors").touch()
    body = body_of(
        str(tmp_path / "base"), callbacks=f"{tmp_path}/train.py:f", lora=2, save="a.safetensors", log_dir="a"
    )
    assert (body["model"], body["callbacks"], body["adapters_only"]) == ("./base", "train.py:f", True)
    assert "log_dir" not in body
    Path(".gitignore").write_text("*.safetensors\n")
    with pytest.raises(InputError, match=r"Add !base/model\.safetensors to \.whaleignore"):
        body_of("base")
