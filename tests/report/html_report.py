"""Read report.html without a browser, and run its commands."""

import html
import json
import re
import subprocess
from pathlib import Path


class HtmlReport:
    """The report of one target set, as it shows for `method`."""

    def __init__(self, store, method, target="skills"):
        self.source = Path(store, "results", target, "report.html").read_text()
        self._method = method

    def _get_section(self, section_id):
        section = re.search(rf'<section id="{section_id}">(.*?)</section>', self.source, re.DOTALL)[1]
        blocks = re.split(r'<div data-method="(\w+)"', section)
        return dict(zip(blocks[1::2], blocks[2::2], strict=True))[self._method]

    @property
    def data(self):
        return json.loads(re.search(r'type="application/json">(.*?)</script>', self.source, re.DOTALL)[1])

    @property
    def status(self):
        return re.search(r'class="headline (\w+)"', self._get_section("verdict"))[1]

    @property
    def headline(self):
        return html.unescape(re.search(r'class="headline \w+">(.*?)</p>', self._get_section("verdict"))[1])

    @property
    def findings(self):
        """The status and the answer of each finding, by title."""
        pattern = r'<div class="(\w+)"><dt>(.*?)</dt><dd><b>(.*?)</b>'
        return {
            title: (status, answer)
            for status, title, answer in re.findall(pattern, self._get_section("verdict"))
        }

    @property
    def commands(self):
        return list(map(html.unescape, re.findall(r"<pre>(.*?)</pre>", self._get_section("next"), re.DOTALL)))


def run_command(cli, command):
    """Have a shell parse `command`, run it in this process, assert success and return the result."""
    script = f'lessjob() {{ printf "%s\\0" "$@"; }}\n{command}'
    arguments = subprocess.run(["sh", "-c", script], capture_output=True, check=True, text=True).stdout
    result = cli(*arguments.split("\0")[:-1])
    assert result.exit_code == 0, (command, result.stderr)
    return result
