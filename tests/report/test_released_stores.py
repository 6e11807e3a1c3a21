import pytest

from tests.formats.test_formats import unpack
from tests.report.html_report import HtmlReport, run_command


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_released_store_gives_todays_report_with_commands_that_run(release, tmp_path, cli, monkeypatch):
    store = unpack(release, tmp_path) / "store"
    monkeypatch.chdir(tmp_path)
    assert cli("pull", store, "--out=pulled").exit_code == 0
    report = HtmlReport("pulled", {"v1": "whitened", "v2": "combined"}[release])
    assert report.findings["Evaluation"][1] == "Inconclusive"
    selects = [command for command in report.commands if command.startswith("lessjob select")]
    assert selects and all(run_command(cli, command).stdout for command in selects)
