"""What every page has: sign-in, themes, the keyboard and failures."""

import re

from playwright.sync_api import expect

from tests.dashboard.pages import CONFIG, PRICED_CLUSTER


def test_a_token_in_the_address_signs_in_and_is_taken_out(dashboard, server):
    page = dashboard.page
    page.goto(f"{server.url}/#token={server.token}")
    expect(dashboard.title).to_have_text("Plans")
    assert server.token not in page.url
    page.reload()
    expect(dashboard.title).to_have_text("Plans")
    dashboard.button("Sign out").click()
    page.reload()
    expect(dashboard.title).to_have_text("Sign in")


def test_a_shared_address_opens_after_signing_in(dashboard, server, plans):
    page = dashboard.page
    page.goto(f"{server.url}/#/compare?plans={plans['data']['id']},{plans['pipeline']['id']}")
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type("not the token\n")
    expect(page.get_by_role("alert")).to_contain_text("refused")
    page.keyboard.type(f"{server.token}\n")
    expect(dashboard.title).to_have_text("Compare plans")
    dashboard.expect_logged("401")


def test_the_keyboard_alone_compares_and_explores_plans(dashboard, server, plans):
    # Made anew, so that they are on the list's first page whatever other tests have added.
    asked = {"data": "dp=4", "pipeline": "dp=2,tp=2,layers=1:1,micro_batch_size=2"}
    plans = {
        name: server.create("/v1/estimates", model=CONFIG, batch_size=20, cluster=PRICED_CLUSTER, strategy=strategy)
        for name, strategy in asked.items()
    }
    page = dashboard.open("/plans")
    for name in ("pipeline", "data"):  # the newer comes first
        dashboard.tab_to(page.locator(f"input[value='{plans[name]['id']}']"))
        page.keyboard.press("Space")
    dashboard.tab_to(dashboard.button("Compare"), "Shift+Tab")
    page.keyboard.press("Enter")
    expect(dashboard.title).to_have_text("Compare plans")
    dashboard.tab_to(page.get_by_role("article", name="Plan A").get_by_role("link").first)
    page.keyboard.press("Enter")
    expect(dashboard.title).to_contain_text("on lab")

    dashboard.tab_to(page.get_by_role("radio", name="Stage 0"))
    page.keyboard.press("ArrowDown")
    expect(page.get_by_role("table", name="Layers of stage 1")).to_be_visible()
    dashboard.tab_to(dashboard.button("Zoom in"))
    page.keyboard.press("Enter")
    expect(page.locator("output")).to_have_text(re.compile("^0 ms to"))
    dashboard.tab_to(dashboard.button("Later"))
    page.keyboard.press("Enter")
    expect(page.locator("output")).to_have_text(re.compile(r"^(?!0 ms).* to "))


def test_charts_follow_the_theme(dashboard, plans):
    def colours():
        chart = dashboard.chart("Predicted step time").evaluate("chart => chart.instance.getOption().series[0].color")
        return page.evaluate("getComputedStyle(document.body).backgroundColor"), chart

    page = dashboard.compare(plans["data"], plans["pipeline"])
    light = colours()
    page.get_by_label("Theme").select_option("dark")
    dark = colours()
    assert dark[0] != light[0] and dark[1] != light[1]
    page.reload()
    assert colours() == dark
    page.emulate_media(color_scheme="dark")
    page.get_by_label("Theme").select_option("system")
    assert colours() == dark


def test_wrong_addresses_say_what_is_wrong(dashboard, plans):
    page = dashboard.open("/plans/0123456789abcdef")
    expect(dashboard.title).to_have_text("Not found")
    expect(page.get_by_role("main")).to_contain_text("0123456789abcdef")
    dashboard.expect_logged("404")
    dashboard.compare(plans["data"])
    expect(page.get_by_role("main")).to_contain_text("two to four plans")
    dashboard.open("/nowhere")
    expect(page.get_by_role("main")).to_contain_text("no page at this address")


def test_a_page_that_cannot_load_offers_to_try_again(dashboard):
    page = dashboard.page
    page.route("**/v1/**", lambda route: route.abort(), times=1)
    dashboard.open("/models")
    expect(page.get_by_role("main")).to_contain_text("The service does not answer")
    dashboard.button("Try again").click()
    expect(dashboard.title).to_have_text("Models")
    dashboard.expect_logged("ERR_FAILED")
