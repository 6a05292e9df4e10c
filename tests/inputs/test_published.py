"""Published weights and the hub, which a server on the loopback plays."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from tests.tiny_configs import TINY
from whale.api.errors import ApiError
from whale.api.inputs import model_of
from whale.errors import InputError
from whale.inputs import hub
from whale.inputs.configs import as_data, read_architecture, weights_of
from whale.inputs.models import classify
from whale.inputs.published import open_model

COMMIT = "c" * 40


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The files of the public model a/open and of a/secret, which needs a token, and the requests that were made."""
    files, asked = {"config.json": json.dumps(TINY["qwen3"]).encode()}, []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            _, _, name, _, _, file = self.path.split("/", 5)
            is_allowed = name == "open" or (name == "secret" and self.headers["Authorization"] == "Bearer hf_own")
            body = files.get(file, b"") if is_allowed else b""
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound" if is_allowed else "RepoNotFound")
            for key, value in {"X-Repo-Commit": COMMIT, "ETag": f'"{len(body)}"', "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "hf_own")
    hub._config_of.cache_clear()
    yield files, asked
    server.shutdown()
    server.server_close()


def test_planning_reads_only_the_config(served):
    _, asked = served
    assert classify(" HF://a/open/ ", None).source == as_data("hf://a/open") == "hf://a/open"
    assert not asked
    model = read_architecture("hf://a/open")
    assert (model.name, model.family) == ("open", "qwen3")
    assert all(path.endswith("/config.json") for path in asked)


def test_the_weights_are_of_the_configs_commit(served, tmp_path):
    files, asked = served
    save_file({"w": np.arange(3, dtype=ml_dtypes.bfloat16)}, tmp_path / "shard")
    files["one.safetensors"] = (tmp_path / "shard").read_bytes()
    files["model.safetensors.index.json"] = b'{"weight_map": {"w": "one.safetensors"}}'
    assert open_model(weights_of("hf://a/open"), (128, 128))["w"].read().tolist() == [0, 1, 2]
    assert asked[-1] == f"/a/open/resolve/{COMMIT}/one.safetensors"


def test_what_the_hub_lacks_is_named(served):
    with pytest.raises(InputError, match=r"no model hf://a/typo.*hf auth login"):
        read_architecture("hf://a/typo")
    with pytest.raises(InputError, match=r"Cannot get model\.safetensors.*no other format"):
        open_model(weights_of("hf://a/open"), (128, 128))


@pytest.mark.parametrize("address", ["hf://gpt2", "hf://a/b/c", "hf://../b", "hf://a/b?x=1", "hf://a/b@", "hf://"])
def test_a_malformed_address_is_refused_without_a_request(served, address):
    with pytest.raises(InputError, match="hf://OWNER/NAME"):
        classify(address, None)
    assert not served[1]


def test_the_service_reads_public_configs_without_its_token_or_its_cache(served):
    assert model_of("hf://a/open", None) == TINY["qwen3"] | {"whale_name": "open"}
    assert read_architecture("hf://a/secret").name == "secret"
    with pytest.raises(ApiError, match="only public models"):
        model_of("hf://a/secret", None)
    served[0]["config.json"] = b" " * 2**21
    with pytest.raises(ApiError, match="too large"):
        model_of("hf://a/open", None)


def test_only_a_folder_with_weights_has_any(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY["llama"]))
    assert weights_of(tmp_path) is None
    save_file({"w": np.zeros(1)}, tmp_path / "model.safetensors")
    assert weights_of(tmp_path) == tmp_path
    assert weights_of(tmp_path / "config.json") is None
    assert read_architecture(as_data(tmp_path)) == read_architecture(tmp_path)


def test_quantised_tensors_are_expanded(tmp_path):
    save_file(
        {
            "a.weight": np.full((3, 2), 1.5, ml_dtypes.float8_e4m3fn),
            "a.weight_scale_inv": np.array([[2], [4]], "float32"),
            "b_blocks": np.full((1, 1, 2, 16), 0xF1, "uint8"),  # 0.5, and then -6
            "b_scales": np.array([[[127, 129]]], "uint8"),
        },
        tmp_path / "model.safetensors",
    )
    tensors = open_model(tmp_path, (2, 2))
    assert tensors["a.weight"].read().tolist() == [[3, 3], [3, 3], [6, 6]]
    assert tensors["b"].shape == tensors["b"].read().shape == (1, 64, 1)
    assert tensors["b"].read().ravel().tolist() == [0.5, -6] * 16 + [2, -24] * 16


def test_damaged_files_are_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"w": np.zeros(9)}, path)
    opened = open_model(tmp_path, (128, 128))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="has changed"):
        opened["w"].read()
    with pytest.raises(InputError, match="not a whole safetensors file"):
        open_model(tmp_path, (128, 128))
    path.unlink()
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../other.safetensors"}}')
    with pytest.raises(InputError, match="a file beside it"):
        open_model(tmp_path, (128, 128))
