"""The dashboard in Chromium, on a run whose every text is markup; and what its server refuses."""

import http.client
import json
import re
import shutil
import time
from urllib.parse import urlsplit

import pytest
from browsing import CHROMIUM, chromium, click_step, dashboard, file_server, require, settled
from playwright.sync_api import expect
from stored_runs import RunWriter, tool

from lego_data import read_exclusions
from lego_proxy import Message
from lego_trainer.review.index import Index
from lego_trainer.review.run import StoredRun
from lego_trainer.review.summaries import key_of
from lego_trainer.storage.store import RunFolder

expect.set_options(timeout=60_000)

MARKUP = '"><img src=x onerror=window.hacked=1><script>window.hacked=1<' + "/script><marquee>"
TASK = key_of(MARKUP)
WITH_MARKUP = [
    *("curves", "outcomes", "tasks", "config", "compare", "rollouts/step/1", f"rollouts/task/{TASK}", "group/group/0"),
    *(f"rollout/train-000000-00/{tab}" for tab in ("transcript", "tokens", "diff", "tests")),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    writer = RunWriter(root / "run", model={"name": MARKUP}, **{MARKUP: MARKUP})
    turns = [tool(MARKUP, MARKUP, **{MARKUP: MARKUP}), (Message("assistant", MARKUP, MARKUP), "")]
    verdict = {"reason": MARKUP, "results": {MARKUP: MARKUP}, "output": MARKUP, "set_aside": [MARKUP]}
    details = {"verdict": verdict, "changes": {MARKUP: {"content": MARKUP}}, "originals": {}}
    for name, reward in (("00", 0), ("01", 1), *((f"{n:02}", None) for n in range(2, 9))):
        writer.rollout(
            f"train-000000-{name}", reward, turns, details, task=MARKUP, harness=MARKUP, error=MARKUP, flags=[MARKUP]
        )
    writer.step(1, [0])
    writer.steps([2, 3]).save_tokenizer()
    evaluation = RunWriter(root / "evaluation", steps=0)
    evaluation.rollout("val-000000-0000", 1)
    evaluation.step(0, [], pearson=None, val_reward=1, val_rollouts=1, val_scored=1)
    return writer.path


@pytest.fixture(scope="module")
def url(run):
    for folder in run.parent.iterdir():  # So that no view is opened before its rollouts are indexed.
        Index(StoredRun(folder)).update()
    with dashboard(run.parent) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    require(CHROMIUM, "Chromium")
    with chromium("--host-resolver-rules=MAP evil.test 127.0.0.1") as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Without the content security policy, which would hide markup that got through."""
    with browser.new_context(bypass_csp=True, viewport={"width": 1400, "height": 900}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.set_default_timeout(60_000)
        yield page
    assert not errors


def visit(page, url):
    page.goto(url)
    assert "This view failed" not in settled(page).inner_text("main")
    return page


def request(url, path, method="GET", body=None, **headers):
    """The path goes out as it is written."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def assert_text_stays_text(page, url, views):
    for view in views:
        assert MARKUP in visit(page, f"{url}#/run/{view}").inner_text("main"), view
        assert page.evaluate("!window.hacked && !document.querySelector('main img, main script, marquee')"), view


def test_markup_stays_text_in_every_view_and_none_overflows_a_phone(page, url):
    page.set_viewport_size({"width": 380, "height": 800})
    for view in [*WITH_MARKUP, "behaviour"]:
        assert_text_stays_text(page, url, [view])
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), view


def test_the_static_copy_works_from_a_plain_server_and_asks_no_other(page, run, lego_rl, tmp_path):
    assert lego_rl("export", run, "--dashboard", tmp_path / "copy").returncode == 0
    answers = []
    page.on("response", lambda response: answers.append((urlsplit(response.url).hostname, response.ok)))
    with file_server(tmp_path) as port:
        url = f"http://127.0.0.1:{port}/copy/"
        assert_text_stays_text(page, url, [view for view in WITH_MARKUP if view != "compare"])
        assert not page.get_by_text("Flag task").count()
        visit(page, f"{url}#/run/agreement").locator("a.piece").first.click()
        expect(page.get_by_label("Token", exact=True)).to_contain_text("Trainer")
    assert set(answers) == {("127.0.0.1", True)}


def test_an_aggregate_leads_to_just_the_rollouts_that_it_counts(page, url):
    for view, chart, share, rows in [
        ("outcomes", "Why rollouts ended", 0.1, 7),
        ("outcomes", "Groups by rollouts solved", 0.9, 4),
        ("outcomes", "Rollouts solved per group", 0.5, 17),
        ("behaviour", "Running tests", 1, 0),
        ("behaviour?harness=openhands", "Tool mix", 0.9, 4),
    ]:
        click_step(visit(page, f"{url}#/run/{view}"), chart, share)
        expect(page.locator(".heading p")).to_contain_text(re.compile(f"^{rows} rollouts"))
    visit(page, f"{url}#/run/outcomes").get_by_role("link", name="7", exact=True).click()
    expect(page.locator("tbody tr", has_text="setup failed")).to_have_count(7)
    visit(page, url + "#/run").get_by_role("figure", name="Gradient norm").locator("svg").focus()
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
        settled(page)
    expect(page.locator("h2")).to_have_text("Step 2")


def test_an_open_page_follows_new_steps_and_a_resume_that_takes_some_back(page, tmp_path):
    writer = RunWriter(tmp_path).steps([1])
    with dashboard(tmp_path) as url:
        points = (
            visit(page, f"{url}#/{tmp_path.name}/outcomes")
            .get_by_role("figure", name="Groups with signal")
            .locator("circle")
        )
        writer.steps([2, 3])
        expect(points).to_have_count(3)
        RunFolder(tmp_path, 2).rewind(2)
        expect(points).to_have_count(2)
    expect(page.locator(".banner")).to_contain_text("The server has stopped")


def test_a_run_that_was_only_evaluated_opens(page, url):
    for view in ("curves", "outcomes", "tasks", "behaviour", "rollouts", "rollout/val-000000-0000"):
        assert visit(page, f"{url}#/evaluation/{view}").locator("main .card").count(), view


def test_a_flag_reaches_the_exclusion_list_and_can_be_taken_back(page, url, run):
    visit(page, f"{url}#/run/group/group/0").get_by_text("Flag task").click()
    page.get_by_text("Exclude from training").click()
    expect(page.locator(".flag")).to_contain_text("cannot hold this task's name")
    visit(page, f"{url}#/run/rollouts/task/{key_of('task-1')}").get_by_text("Flag task").click()
    page.get_by_label("Reason").fill("<b>flaky</b>")
    page.get_by_text("Exclude from training").click()
    expect(page.locator(".flag")).to_contain_text("flagged: <b>flaky</b>")
    assert read_exclusions(run / "excluded.txt") == ["task-1"]
    page.get_by_text("Remove flag").click()
    expect(page.get_by_text("Flag task")).to_be_visible()
    assert read_exclusions(run / "excluded.txt") == []


def test_another_sites_page_neither_reads_nor_flags_even_with_the_address(browser, url, run, tmp_path):
    (tmp_path / "index.html").write_text("<p>Another site</p>")
    attack = """async ([url, body]) => {
        const headers = { "Content-Type": "application/json" };
        const tried = (...request) => fetch(...request).then((response) => response.text(), () => "");
        const loaded = (tag, src) => new Promise((done) => document.body.append(Object.assign(
            document.createElement(tag), { src, onload: () => done("loaded"), onerror: () => done("") })));
        return await tried(url + "api/1/run.json") + await loaded("script", url + "api/1/run.json")
            + await tried(url + "api/1/flag", { method: "POST", body, mode: "no-cors" })
            + await tried(url + "api/1/flag", { method: "POST", body, headers });
    }"""
    body = json.dumps({"task": key_of("task-2"), "flagged": True})
    with file_server(tmp_path) as port, browser.new_context() as context:
        page = context.new_page()
        for host in ("evil.test", "127.0.0.1"):
            page.goto(f"http://{host}:{port}/")
            assert page.evaluate(attack, [url, body]) == ""
        # DNS rebinding: the other site's name now leads to the dashboard.
        assert page.goto(url.replace("127.0.0.1", "evil.test") + "api/1/run.json").status == 403
    assert "task-2" not in "".join(path.read_text() for path in run.glob("excluded.txt"))


def test_the_server_wants_its_secret_and_its_own_origin(url):
    root, flag = urlsplit(url).path, json.dumps({"task": key_of("task-1"), "flagged": False})
    assert urlsplit(url).hostname == "127.0.0.1"
    for path in ("/", "/api/runs.json", "/wrong/api/runs.json", f"{root[:-2]}/api/runs.json", "/%ff%00/"):
        assert request(url, path)[0] == 403
    post = {"method": "POST", "body": flag, "Content_Type": "application/json"}
    changes = [{}, {"Origin": "null"}, {"Sec_Fetch_Site": "same-site"}, {"Content_Type": "text/plain"}, {"body": "[]"}]
    assert [request(url, f"{root}api/1/flag", **post | change)[0] for change in changes] == [200, 403, 403, 400, 400]


def test_no_name_and_no_link_leads_out_of_the_run(tmp_path):
    outside = RunWriter(tmp_path / "outside")
    outside.rollout("train-000000-00", 1, [(Message("assistant", "SECRET"), "")], {"verdict": {"output": "SECRET"}})
    (outside.path / "excluded.txt").write_text("task-0 # SECRET")
    writer = RunWriter(tmp_path / "run", tasks={"train": str(tmp_path / "run/../outside")}).steps([1])
    writer.rollout("train-000009-00", 1, id="../../outside/rollouts/train-000000-00")
    for name in ("journals/train-000000-00.journal", "rollouts/train-000000-00.json", "excluded.txt", ".index.sqlite"):
        (writer.path / name).unlink(missing_ok=True)
        (writer.path / name).symlink_to(outside.path / name)
    shutil.copy(outside.path / "rollouts/train-000000-00.json", tmp_path / "secret.json")
    with dashboard(writer.path) as url:
        root, deadline = urlsplit(url).path, time.monotonic() + 60
        while json.loads(request(url, f"{root}api/0/pulse.json")[1])["index"]["steps"] == "":
            assert time.monotonic() < deadline
        for path in ("pulse", "list/step/-1", "rollout/train-000000-00", "tokens/train-000000-00"):
            code, text = request(url, f"{root}api/0/{path}.json")
            assert code == 200 and "SECR" not in text and "outside" not in text
        for up in ("../", "..%2f", "%2e%2e/", "..%5c"):
            for path in (
                f"{up}server.py",
                f"api/0/rollout/{up * 2}secret.json",
                f"{up * 12}{str(tmp_path)[1:]}/secret.json",
            ):
                assert request(url, root + path)[0] in (403, 404)
    assert not (outside.path / ".index.sqlite").exists()
