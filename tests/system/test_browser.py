"""The dashboard in headless Chromium, against a live cluster."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.cluster import held_until_released
from support.dashboard import HOSTILE, Dashboard

pytestmark = pytest.mark.system
expect.set_options(timeout=60_000)


@pytest.fixture
def page(cluster):
    """It must load once, fetch nothing from elsewhere, and meet no error."""
    with Dashboard(cluster) as board, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors, requests = browser.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: requests.append(request))
        page.goto(board.url)
        yield page
        assert errors == [] and sum(each.is_navigation_request() for each in requests) == 1
        assert all(each.url.startswith(f"http://127.0.0.1:{board.port}/") for each in requests)


def test_a_job_appears_runs_and_ends_and_its_html_stays_text(cluster, page):
    expect(page.locator("#queue")).to_contain_text("Nothing is running")
    cluster.blocker("all", "--gpus", "4")
    line = f'echo "$TEXT"; {held_until_released("it")}; echo goodbye'
    cluster.shell(line, "--name", HOSTILE, "--env", f"TEXT={HOSTILE}")
    row = page.locator("#queue tr", has_text=HOSTILE)
    expect(row).to_contain_text("waiting for 1 GPU")
    cluster.release("all")
    expect(row).to_contain_text("running")
    row.click()
    expect(page.locator("#job pre")).to_have_text(HOSTILE)
    cluster.release("it")
    expect(page.locator("#job pre")).to_contain_text("goodbye")
    expect(page.locator("#ended tr", has_text=HOSTILE)).to_contain_text("succeeded")
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]


def test_a_job_is_found_and_cancelled_and_the_theme_changes(cluster, page):
    job_id, _ = cluster.blocker("a", "--name", "doomed"), cluster.blocker("b", "--name", "spared")
    expect(page.locator("#queue tr[data-job]")).to_have_count(2)
    page.fill("#search", "doom")
    expect(page.locator("#queue tr[data-job]")).to_have_count(1)
    page.click("#queue tr[data-job]")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#job")).to_contain_text("cancelled")
    assert [job["name"] for job in cluster.json("jobs")] == ["spared"]
    assert cluster.show(job_id)["state"] == "cancelled"

    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")
    page.select_option("#theme", "light")
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
