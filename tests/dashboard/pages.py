"""What the dashboard's tests share: their inputs, and the steps that a user takes."""

from playwright.sync_api import expect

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
        self.page.goto(f"{self.server.url}/#{address}{'&' if '?' in address else '?'}token={self.server.token}")
        expect(self.title).to_be_visible()
        return self.page

    def compare(self, *plans):
        return self.open(f"/compare?plans={','.join(plan['id'] for plan in plans)}")

    def expect_logged(self, text):
        """Chromium itself logs each failed request. Take those that a test has caused off the list."""
        assert any(text in problem for problem in self.problems), self.problems
        self.problems = [problem for problem in self.problems if text not in problem]

    @property
    def title(self):
        return self.page.get_by_role("heading", level=1)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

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
