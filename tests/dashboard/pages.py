"""What the dashboard's tests share: their inputs, and the steps that a user takes."""

import json
import re

from playwright.sync_api import expect
from typer.testing import CliRunner

from whale.cli.commands import app

CONFIG = {"model_type": "gpt2", "vocab_size": 512, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 256}
PRICED_CLUSTER = """\
name: lab
nodes:
  - {device: T4, devices: 4, count: 2, price_per_hour: 36}
"""
MARKUP = '<img src="x" class="injected"><b class="injected">&amp;'


class Dashboard:
    def __init__(self, page, server):
        self.page, self.server, self.problems = page, server, []
        page.on("console", lambda message: message.type in ("error", "warning") and self.problems.append(message.text))
        page.on("pageerror", lambda error: self.problems.append(error.stack))
        page.on("request", self._check_host)

    def _check_host(self, request):
        if not request.url.removeprefix("blob:").startswith(f"{self.server.url}/"):
            self.problems.append(f"asked for {request.url}")

    def open(self, address):
        """Sign in, and go to an address such as /plans."""
        self.page.evaluate("document.querySelector('h1')?.remove()")  # or the last page would pass for the new one
        self.page.goto(f"{self.server.url}/#{address}{'&' if '?' in address else '?'}token={self.server.token}")
        expect(self.title).to_be_visible()
        return self.page

    def compare(self, *plans):
        return self.open(f"/compare?plans={','.join(map(id_of, plans))}")

    def plan(self, plan):
        return self.open(f"/plans/{id_of(plan)}")

    def submit(self, button):
        """Send a form that started from a plan, and return the new plan."""
        self.button(button).click()
        expect(
            self.page.get_by_role("heading", name="Compare plans").or_(self.page.get_by_role("alert"))
        ).to_be_visible()
        assert "plans=" in self.page.url, self.page.get_by_role("alert").inner_text()
        return self.server.get(f"/v1/plans/{self.page.url.rpartition(',')[2]}")

    def expect_logged(self, text):
        """Chromium itself logs each failed request. Take those that a test has caused off the list."""
        assert any(text in problem for problem in self.problems), self.problems
        self.problems = [problem for problem in self.problems if text not in problem]

    @property
    def title(self):
        return self.page.get_by_role("heading", level=1)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def copied(self, button):
        self.button(button).click()
        expect(self.page.locator("#toast")).to_contain_text("copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def rows(self, table):
        """Each row as its cells' text by their headers."""
        found = self.page.get_by_role("table", name=table, exact=True)
        expect(found).to_be_visible()
        headers, *rows = found.evaluate("table => [...table.rows].map(row => [...row.cells].map(c => c.innerText))")
        return [dict(zip(headers, row, strict=True)) for row in rows]

    def stat(self, name):
        return self.page.locator(".stat", has=self.page.get_by_text(name, exact=True)).locator("b")

    def cells(self, field):
        """One row of the comparison."""
        return self.page.locator("tr", has=self.page.get_by_role("rowheader", name=field, exact=True)).locator("td")

    def chart(self, card):
        return self.page.get_by_role("region", name=card, exact=True).locator("whale-chart")

    def download(self, button):
        with self.page.expect_download() as started:
            self.button(button).click()
        return started.value

    def tab_to(self, target, key="Tab"):
        for _ in range(60):
            self.page.keyboard.press(key)
            if target.evaluate("element => element === document.activeElement"):
                return
        raise AssertionError(f"{key} does not reach {target}")


def drawn(chart):
    """The data of each series that a chart shows."""
    return chart.evaluate("element => element.instance.getOption().series.map(series => series.data)")


def id_of(plan):
    return plan["id"] if isinstance(plan, dict) else plan.id


def command(*arguments):
    """What `whale` prints."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def seconds(text):
    """The first time in a text."""
    number, unit = re.search(r"([\d,.]+) (ms|s|min|h|days)(?![a-z])", text).groups()
    return amount(number) * {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "days": 86_400}[unit]


def amount(text):
    return float(text.replace(",", ""))
