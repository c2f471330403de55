"""How `trainwarden demo` finds its model, and what it says if it cannot. Its hub is a stand-in on loopback."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.saved_models import save_language_model
from trainwarden.cli import main


class Hub(BaseHTTPRequestHandler):
    """Has no model at all."""

    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        yield
        server.shutdown()


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(("offline", "cause"), [("0", "not a valid model identifier"), ("1", "couldn't connect")])
def test_a_model_that_the_hub_does_not_give_is_named_without_a_traceback(monkeypatch, offline, cause):
    """Offline mode ends as a dead connection does, without the hub client's minute of retries."""
    monkeypatch.setenv("HF_HUB_OFFLINE", offline)
    name = "someone/misspelt"
    command = [sys.executable, "-m", "trainwarden", "demo", "--no-serve", "--model", name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 2
    *_, problem, advice = result.stderr.splitlines()
    assert problem.startswith(f'trainwarden: cannot use the model "{name}".')
    assert cause in problem
    assert advice.startswith("--model takes")
    assert "Traceback" not in result.stderr


@pytest.mark.usefixtures("hub")
def test_a_cached_model_needs_no_hub(tmp_path):
    cached, commit = tmp_path / "hub/hub/models--someone--tiny", "0" * 40
    save_language_model(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    code = "from trainwarden.demo.finetune import FineTune; print(FineTune('someone/tiny').loss_before)"
    assert float(subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1]) > 0


@pytest.mark.parametrize(
    ("model", "message"),
    [("./absent", "is not a folder"), ("weights.bin", "is not a folder"), (" ", "is not a folder"), (".", "no config")],
)
def test_a_wrong_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, capsys, model, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").touch()
    assert main(["demo", "--model", model]) == 2
    assert message in capsys.readouterr().err


def test_it_does_not_train_with_the_monitor_switched_off(monkeypatch, capsys):
    monkeypatch.setenv("TRAINWARDEN_DISABLED", "1")
    assert main(["demo"]) == 2
    assert "TRAINWARDEN_DISABLED is set" in capsys.readouterr().err
