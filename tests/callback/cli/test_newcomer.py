"""The command line, as it is typed by someone who has not read the manual."""

import pytest

from tests.support.journals import MadeUpRun
from trainwarden.cli import main


def finished(folder, name):
    run = MadeUpRun(folder, name)
    run.step()
    run.end()


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 2
    assert "Give a run's verdict" in capsys.readouterr().err


@pytest.mark.parametrize("place", [".", ".trainwarden/", ".trainwarden/runs/"])
@pytest.mark.parametrize("command", [["report"], ["diff", "sft", "sft"], ["clean", "sft"]])
def test_dir_may_be_the_folder_around_the_data_folder_or_its_runs(tmp_path, monkeypatch, capsys, command, place):
    finished(tmp_path / ".trainwarden", "sft")
    (tmp_path / "runs" / "of-another-tool").mkdir(parents=True)
    (tmp_path / "runs" / "of-another-tool" / "log.jsonl").write_text('{"loss": 1}\n')
    monkeypatch.chdir(tmp_path)
    assert main([*command, "--dir", place]) == 0
    assert "sft (" in capsys.readouterr().out


def test_a_data_folder_is_itself_even_with_another_inside(tmp_path, capsys):
    finished(tmp_path, "outer")
    finished(tmp_path / ".trainwarden", "inner")
    assert main(["report", "--dir", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("outer")


def test_a_file_that_cannot_be_written_is_named_plainly(data_dir, capsys):
    finished(data_dir, "sft")
    page = data_dir / "typo" / "run.html"
    assert main(["report", "--html", str(page)]) == 2
    assert capsys.readouterr().err == f"trainwarden: {page}: No such file or directory\n"
