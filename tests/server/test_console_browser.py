"""The console in Chromium, mounted under a prefix. Any error in the browser's own console fails a test."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

import towpath as tp
from tests.support.flows import (
    TIMEOUT_S,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
)
from tests.support.programs import require_program

expect.set_options(timeout=TIMEOUT_S * 1000)
UNSAFE_ID = '../<img src=x onerror="alert(1)">?a=%2F#'


@pytest.fixture(scope="module")
def chromium():
    """Run Playwright on a dedicated thread, because each test has its own event loop."""
    program = require_program("chromium")
    with ThreadPoolExecutor(1) as thread:
        playwright = thread.submit(sync_playwright().start).result()
        try:
            yield thread, thread.submit(playwright.chromium.launch, executable_path=program).result()
        finally:
            thread.submit(playwright.stop).result()


@pytest.fixture
async def app(sqlite_url):
    app = tp.App(sqlite_url)

    @app.task(retry=tp.Retry(attempts=1))
    async def work(parts):
        return 12 // parts

    async with app:
        yield app


@pytest.fixture
async def browse(app, serve, token, chromium):
    """Return a function that calls its argument with a signed-in page, on the browser's thread."""
    thread, browser = chromium
    host, errors = FastAPI(), []
    host.mount("/flows", server := tp.create_server(app, token=token))
    served = await serve(host)

    def sign_in():
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT_S * 1000)
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.goto(server.login_link(f"{served.url}/flows"))
        return page

    page = await asyncio.wrap_future(thread.submit(sign_in))
    yield lambda interact: asyncio.wrap_future(thread.submit(interact, page))
    await asyncio.wrap_future(thread.submit(page.context.close))
    # Chromium also logs the status of a page that rejects a form or asks for a login, and a click that
    # precedes the autofocus of a new page.
    assert [error for error in errors if not re.search("status of (401|409)|already has a focused", error)] == []


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"the keyboard does not reach {target}")


def activate_by_mouse(page, target, text=None):
    target.fill(text) if text else target.click()


def activate_by_keyboard(page, target, text=None):
    tab_to(page, target)
    page.keyboard.insert_text(text) if text else page.keyboard.press("Enter")


async def start_blocked_run(app, id=UNSAFE_ID):
    run = await deploy_and_start(app, build_sequence(share=build_task(result="share")), {"parts": 0}, id=id)
    with pytest.raises(tp.RunBlocked):
        await wait_for_context(run)
    return run


@pytest.mark.parametrize("activate", [activate_by_mouse, activate_by_keyboard])
async def test_incident_is_retried_and_user_task_approved(app, browse, activate):
    blocked_run = await start_blocked_run(app)
    review = build_sequence(
        "claim", review={"nodeType": "STATE", "config": {"assignee": "manager", "resultVariable": "why"}}
    )
    review["edges"][1]["action"] = "approve"
    claim = await deploy_and_start(app, review)

    def interact(page):
        for name in "Stuck", "TASK_FAILED", UNSAFE_ID:
            with page.expect_navigation():
                activate(page, page.get_by_role("link", name=name, exact=True))
        expect(page.locator("pre")).to_contain_text("12 // parts")
        activate(page, page.get_by_text("Retry with variables"))
        activate(page, page.get_by_label("Variables to merge first"), '{"parts": 4}')
        activate(page, page.get_by_role("button", name="Set and retry"))
        expect(page.get_by_text("Retried 1 incident.")).to_be_visible()
        expect(page.locator("#state")).to_have_text("Succeeded")

        for name in "Inbox", "Act as manager":
            with page.expect_navigation():
                activate(page, page.get_by_role("link", name=name, exact=True))
        activate(page, page.get_by_label("Data"), "Within budget")
        activate(page, page.get_by_role("button", name="approve"))
        expect(page.get_by_text("Nothing waits here.")).to_be_visible()

    await browse(interact)
    assert await wait_for_context(blocked_run) == {"parts": 4, "share": 3}
    assert await wait_for_context(claim) == {"why": "Within budget"}
    assert "manager" in [
        (entry.detail or {}).get("actor") for entry in await list_history_entries(claim, "NODE_COMPLETED")
    ]


async def test_live_update_keeps_focus_and_input(app, browse):
    run = await start_blocked_run(app)

    def begin_typing(page):
        page.get_by_label("Instance id").fill(UNSAFE_ID)
        page.keyboard.press("Enter")
        page.get_by_text("Retry with variables").click()
        page.get_by_label("Variables to merge first").fill('{"par')

    def continue_typing(page):
        expect(page.locator("#state")).to_have_text("Succeeded")
        expect(page.locator("[data-node-id=end]")).to_have_attribute("data-marks", "visited")
        expect(page.get_by_text("Cancel this instance")).to_have_count(0)
        page.keyboard.type("ts")
        expect(page.locator(".stale textarea")).to_have_value('{"parts')

    await browse(begin_typing)
    await run.retry(context={"parts": 2})
    await browse(continue_typing)


async def start_claims(app, count, **config):
    definition = build_sequence("claim", review={"nodeType": "STATE", "config": {"assignee": "manager", **config}})
    definition["edges"][1]["action"] = "approve"
    return [await deploy_and_start(app, definition, {"amount": 40}, id=f"claim-{index}") for index in range(count)]


def open_inbox(page):
    page.get_by_role("link", name="Inbox").click()
    with page.expect_navigation():
        page.get_by_role("link", name="Act as manager").first.click()


def approve_first_claim(page, comment=""):
    page.get_by_label("Comment").first.fill(comment)
    with page.expect_navigation():
        page.get_by_role("button", name="approve").first.click()


async def test_double_click_approves_one_claim(app, browse):
    await start_claims(app, 4)

    def double_click(page):
        open_inbox(page)
        approve_first_claim(page)
        button = page.get_by_role("button", name="approve").first
        box = button.bounding_box()
        with page.expect_navigation():
            button.click()
        # The slowest double click: the second click lands on the next page, which has a button at the same position.
        page.mouse.click(box["x"] + 10, box["y"] + 10)
        assert button.bounding_box() == box
        page.wait_for_timeout(300)

    await browse(double_click)
    assert [item.instance_id for item in (await app.inbox()).items] == ["claim-2", "claim-3"]


async def test_approval_of_changed_claim_is_rejected_and_shows_the_change(app, browse):
    [claim] = await start_claims(app, 1)

    def approve_stale_claim(page):
        approve_first_claim(page, "Fine")
        expect(page.get_by_role("alert")).to_contain_text("Nothing was done: amount changed")
        expect(page.locator(".changes dl")).to_have_text("amount4999")
        expect(page.get_by_label("Comment")).to_have_value("Fine")

    await browse(open_inbox)
    await claim.set_variables({"amount": 4999})
    await browse(approve_stale_claim)
    assert (await claim.instance()).state == "WAITING"
    await browse(approve_first_claim)
    assert await wait_for_context(claim) == {"amount": 4999}


async def test_comment_is_in_timeline_and_not_restored_into_another_claim(app, browse):
    await start_claims(app, 2)

    def approve_and_go_back(page):
        open_inbox(page)
        approve_first_claim(page, "Only for the first")
        page.go_back()
        expect(page.locator("article")).to_have_count(1)
        expect(page.get_by_label("Comment")).to_have_value("")
        page.get_by_label("Instance id").fill("claim-0")
        page.keyboard.press("Enter")
        expect(page.locator("#timeline")).to_contain_text('by manager, with "Only for the first"')

    await browse(approve_and_go_back)


async def test_comment_stays_text_unless_it_is_marked_as_json(app, browse):
    comments = ["1.50", "12345678901234567890123", "[urgent] fine"]
    claims = await start_claims(app, 4, resultVariable="comment")

    def approve_all(page):
        open_inbox(page)
        url = page.url
        for comment in comments:
            approve_first_claim(page, comment)
            page.goto(url)
        page.get_by_label("Read as JSON").check()
        approve_first_claim(page, "1.50")

    await browse(approve_all)
    assert [(await wait_for_context(claim))["comment"] for claim in claims] == [*comments, 1.5]


def open_incident_group(page):
    for name in "Stuck", "TASK_FAILED":
        with page.expect_navigation():
            page.get_by_role("link", name=name, exact=True).click()


async def test_retry_all_skips_incidents_opened_after_the_page(app, browse):
    shown_runs = [await start_blocked_run(app, f"shown-{index}") for index in range(3)]
    await browse(open_incident_group)
    later_runs = [await start_blocked_run(app, f"later-{index}") for index in range(2)]

    def retry_all(page):
        page.get_by_label("Variables to merge into each").fill('{"parts": 4}')
        page.get_by_role("button", name="Retry all 3").click()
        expect(page.get_by_text("Retried 3 incidents.")).to_be_visible()

    await browse(retry_all)
    assert [await wait_for_context(run) for run in shown_runs] == [{"parts": 4, "share": 3}] * 3
    assert [(await run.instance()).context for run in later_runs] == [{"parts": 0}] * 2


async def test_retry_button_uses_typed_variables(app, browse):
    run = await start_blocked_run(app)

    def retry(page):
        open_incident_group(page)
        page.get_by_text("Retry with variables").click()
        page.get_by_label("Variables to merge first").fill('{"parts": 4}')
        page.get_by_role("button", name="Retry", exact=True).click()
        expect(page.get_by_text("Retried 1 incident.")).to_be_visible()

    await browse(retry)
    assert await wait_for_context(run) == {"parts": 4, "share": 3}


async def test_logout_ends_the_session_on_the_server(browse):
    def log_out(page):
        url, cookies = page.url, page.context.cookies()
        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.context.cookies() == []
        page.context.add_cookies(cookies)
        assert page.goto(url).status == 401

    await browse(log_out)


async def test_label_links_to_instances_that_share_it(app, browse):
    await app.deploy(tp.workflow("empty"))
    for id, value in {"first": UNSAFE_ID, "second": UNSAFE_ID, "third": "other"}.items():
        await app.start("empty", id=id, labels={"k": value})

    def follow_label(page):
        page.get_by_role("link", name="Instances", exact=True).click()
        page.get_by_role("link", name="first").click()
        page.get_by_role("link", name=f"k={UNSAFE_ID}").click()
        expect(page.locator("tr[id^=instance-] td:first-child > a")).to_have_text(["second", "first"])

    await browse(follow_label)
