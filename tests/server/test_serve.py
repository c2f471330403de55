import signal
import socket

import pytest

from tests.support.journals import MadeUpRun
from tests.support.programs import free_port, wait_for
from tests.support.service import ServiceProcess
from trainwarden.cli import main
from trainwarden_server.settings import Settings


def test_it_follows_its_folder_keeps_what_it_acknowledged_through_kill_9_and_stops_on_ctrl_c(tmp_path):
    folder = tmp_path / "a folder 100%41?"
    with ServiceProcess("--dir", folder, "--root-path", "prefix/") as service:
        followed, shipped = MadeUpRun(folder, "followed"), MadeUpRun(tmp_path / "elsewhere", "shipped")
        followed.step()
        shipped.step()
        wait_for(lambda: [run["last_step"] for run in service.get("runs")["runs"]] == [1])
        service.send(shipped)
        service.kill()
        service.start()

        assert {run["name"]: run["last_step"] for run in service.get("runs")["runs"]} == {"followed": 1, "shipped": 1}
        assert service.client.get("/prefix/api/v1/runs").json() == service.get("runs")
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait() == 0
        assert service.url in service.output()
        assert "Traceback" not in service.output()
    assert {path.name for path in folder.iterdir()} == {".gitignore", "runs", "trainwarden.db"}


def test_a_silent_run_is_lost_in_the_api_and_the_metrics_and_then_deleted_by_retention(data_dir):
    with ServiceProcess("--lost-after", "1s") as service:
        run = MadeUpRun(data_dir, heartbeat_seconds=0.1)
        # Beats until one is seen while it is fresh, however slow the machine.
        wait_for(lambda: run.step() and service.get("runs", status="running")["runs"])
        wait_for(lambda: service.get("runs", status="lost")["runs"])
        finding = service.get(f"runs/{run.header.run}/findings")["findings"][0]
        assert (finding["check"], finding["severity"]) == ("run-stalled", "warning")
        assert 'check="run-stalled"' in service.client.get("/metrics").text
    with ServiceProcess("--keep", "1s") as service:
        wait_for(lambda: not service.get("runs")["runs"])


def test_it_follows_the_data_folder_of_a_project_and_finds_a_database_in_the_home_folder(tmp_path):
    MadeUpRun(tmp_path / "project" / ".trainwarden").step()
    arguments = "--dir", tmp_path / "project", "--database", "sqlite:///~/runs.db"
    with ServiceProcess(*arguments, env={"HOME": str(tmp_path)}) as service:
        wait_for(lambda: service.get("runs")["runs"])
    assert (tmp_path / "runs.db").exists()


@pytest.mark.parametrize(("host", "shown"), [("0.0.0.0", None), ("::", None), ("::1", "[::1]"), ("node7", "node7")])
def test_links_name_a_host_that_can_be_reached(host, shown):
    assert Settings("", host=host).url_in_links == f"http://{shown or socket.gethostname()}:8765"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--database", "runs.db"], "Use sqlite:///PATH or postgresql://"),
        (["--database", "mysql://user:secret@127.0.0.1/db"], "mysql is not a supported database"),
        (["--database", "sqlite://"], "needs a file"),
        (["--database", "sqlite:///{tmp}/no/such/folder.db"], "unable to open database file"),
        (["--database", "sqlite:///{tmp}/notes.txt"], "file is not a database"),
        (["--database", "postgres://user:secret@127.0.0.1:{closed}/db"], "is unavailable"),
        (["--dir", "{tmp}/notes.txt"], "is a file"),
        (["--public-url", "example.org"], "must start with http"),
        (["--port", "{taken}"], "Address already in use. Choose another"),
    ],
)
def test_a_start_that_cannot_work_says_why(arguments, message, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        values = {"tmp": tmp_path, "closed": free_port(), "taken": taken.getsockname()[1]}
        assert main(["serve", "--port", "0", *(argument.format(**values) for argument in arguments)]) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "secret" not in printed
