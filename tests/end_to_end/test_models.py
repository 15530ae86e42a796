"""Where the weights come from, and what is said when they do not come."""

import hashlib
import http.server
import json
import threading

import pytest
import transformers

from gputui.workloads.architectures import ARCHITECTURES
from support.commands import findings_of, gputui, sets, statuses, verdict_of

pytestmark = pytest.mark.forks("gputui", "torch")

QWEN = "Qwen/Qwen2.5-0.5B-Instruct"
SMOKE = ["--preset", "qwen-smoke", "--device", "cpu"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback that answers with `status`, or never if that is None."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests += 1
            if server.files:
                self.send_the_file(self.path.rpartition("/")[2])
            elif server.status:
                self.send_error(server.status)
            else:
                released.wait(60)

        do_GET = do_HEAD

        def send_the_file(self, name):
            """The connection drops where `drops` says, for the weights alone."""
            drops = server.drops if name == "model.safetensors" else None
            if drops == "before the answer" or (drops == "before the body" and self.command == "GET"):
                return
            content = server.files.get(name, b"")
            if self.path.startswith("/api/models/"):
                listing = [{"rfilename": file} for file in server.files]
                content = json.dumps(
                    [] if "/tree/" in self.path else {"id": QWEN, "sha": "a" * 40, "siblings": listing}
                ).encode()
            self.send_response(200 if content else 404)
            etag = hashlib.sha256(content).hexdigest()
            headers = {"X-Repo-Commit": "a" * 40, "ETag": etag, "Content-Length": len(content)}
            for key, value in (headers | ({} if content else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[: len(content) // 2] if drops else content)

    released = threading.Event()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.status, server.requests, server.files, server.drops = 404, 0, {}, None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    yield server
    released.set()
    server.shutdown()


@pytest.fixture
def small_qwen(importable):
    importable(
        "sitecustomize",
        "from gputui.workloads.architectures import ARCHITECTURES\n"
        f"ARCHITECTURES[{QWEN!r}].update(num_hidden_layers=1, vocab_size=300, intermediate_size=64)",
    )


@pytest.mark.parametrize(
    ("status", "why"), [(403, "refused it (HTTP 403)"), (None, "did not answer|cannot be reached")]
)
def test_auto_falls_back_to_random_weights_and_says_why(hub, small_qwen, status, why):
    hub.status = status
    verdict = verdict_of(*SMOKE, *sets(lr=1e-3), code=0)
    assert (verdict["environment"]["weights"], statuses(verdict)["weights"]) == ("random", "skip")
    assert "no GPU tested, random weights" in verdict["headline"]
    assert any(part in notice for part in why.split("|") for notice in verdict["notices"])


@pytest.mark.parametrize("drops", ["before the answer", "before the body", "halfway", None])
def test_auto_falls_back_when_the_connection_drops_but_not_for_a_file_that_is_no_model(
    hub, small_qwen, drops
):
    config = ARCHITECTURES[QWEN] | {"num_hidden_layers": 1, "vocab_size": 300, "intermediate_size": 64}
    hub.files, hub.drops = {"config.json": json.dumps(config).encode(), "model.safetensors": b"x" * 99}, drops
    verdict = verdict_of(*SMOKE, *sets(lr=1e-3), code=0 if drops else 3)
    if drops:
        assert verdict["environment"]["weights"] == "random"
        assert any("its download broke off" in notice for notice in verdict["notices"])
    else:
        assert "Cannot load" in verdict["headline"]


def test_updates_that_round_away_in_a_loaded_models_bf16_weights_are_named(small_qwen):
    for lr, vanishing in (("1e-7", True), ("1e-3", False)):
        findings = findings_of(verdict_of(*SMOKE, *sets(weights="random", dtype="bf16", lr=lr, steps=1)))
        assert ("vanishing_updates" in findings) == vanishing


def test_random_weights_never_touch_the_network(hub, small_qwen):
    verdict_of(*SMOKE, *sets(weights="random", lr=1e-3), code=0)
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "Qwen/Qwen2.5-0.5B-Instrct"}, "the hub has no such model"),
        ({"weights": "pretrained"}, "the hub has no such model"),
        ({"model": "./nowhere"}, "no such folder"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_sentence(hub, settings, words):
    done = gputui(*SMOKE, *sets(**settings))
    assert done.returncode == 3
    assert words in " ".join(done.stdout.split())
    assert "Traceback" not in done.stdout + done.stderr
    assert verdict_of("show", "last")["cause"]["kind"] == "model"


def test_a_checkpoint_that_lacks_tensors_does_not_pass_as_pretrained(tmp_path):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=32, n_head=2, vocab_size=300, bos_token_id=0, eos_token_id=0
    )
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    config.n_layer = 2
    config.save_pretrained(tmp_path / "model")
    verdict = verdict_of(*SMOKE, *sets(model="model", lr=1e-2, steps=30), code=1)
    assert [name for name, status in statuses(verdict).items() if status == "fail"] == ["weights"]
    assert any("without a tokenizer" in notice for notice in verdict["notices"])
