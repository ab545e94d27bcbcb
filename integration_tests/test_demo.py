"""Two steps of the demo, watched in its own dashboard and then reviewed. It is one test, so that it runs once."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from browsing import CHROMIUM, chromium, click_step, dashboard, require, settled
from coin_run import lines
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from lego_proxy import read_journal
from lego_trainer.storage.updates import StoredUpdate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_MS = 900_000


def test_two_steps_of_the_demo(lego_rl, tmp_path):
    out, program = tmp_path / "runs/demo", Path(sys.executable).with_name("lego-rl")
    command = [program, "demo", "--steps", "2", "--validation.samples", "1", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as demo:
        try:
            log = []
            url = next((line.split()[1] for line in demo.stderr if log.append(line) or "Dashboard: " in line), None)
            assert url, "".join(log)
            if CHROMIUM:
                see_a_step_arrive(url)
            summary, errors = demo.communicate(timeout=900)
        finally:
            demo.kill()
    assert demo.returncode == 0, errors
    check_the_run(out, json.loads(summary))
    status = json.loads(lego_rl("status", out, "--json").stdout)
    assert (status["state"], status["step"], status["seconds_left"], status["alarms"]) == ("finished", 2, 0, [])
    require(CHROMIUM, "Chromium")
    go_from_a_curve_to_a_token(out)


def see_a_step_arrive(url):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(url)
        expect(page.locator(".progress")).to_contain_text(re.compile("running.*step 0 of 2"), timeout=PATIENCE_MS)
        entropy = page.get_by_role("figure", name="Entropy").locator("circle")
        assert not entropy.count()
        expect(entropy).to_have_count(1, timeout=PATIENCE_MS)
        expect(page.locator(".progress")).to_contain_text(re.compile(r"step 1 of 2 · .* left"))


def check_the_run(out, summary):
    metrics, rollouts = lines(out / "metrics.jsonl"), lines(out / "rollouts.jsonl")
    assert [m["step"] for m in metrics] == [0, 1, 2]
    assert (summary["val_reward_before"], summary["val_reward_after"]) == tuple(m["val_reward"] for m in metrics[::2])
    for step in metrics[1:]:
        assert (step["lag"], step["scored"]) == (0, step["rollouts"])
        assert step["pearson"] >= 0.999
        assert 0 < step["reward"] < 1
    assert len(rollouts) == sum(m.get("rollouts", 0) + m.get("val_rollouts", 0) for m in metrics)
    for rollout in rollouts:
        traces = read_journal(out / "journals", rollout["id"]).traces
        assert sum(trace.mask.sum() for trace in traces) == rollout["sampled_tokens"] > 0
        details = json.loads((out / "rollouts" / f"{rollout['id']}.json").read_text())
        assert details["verdict"]["reward"] == rollout["reward"]
        if rollout["reward"]:
            assert list(details["changes"]) == list(details["originals"]) == ["solution.py"]
            assert "test_hidden.py::Test::test_1\npassed" in details["verdict"]["output"]
    trained, initial = (AutoModelForCausalLM.from_pretrained(name) for name in (summary["model"], MODEL))
    assert 0 < (trained.model.norm.weight - initial.model.norm.weight).abs().max() < 1e-3
    assert AutoTokenizer.from_pretrained(summary["model"]).chat_template


def go_from_a_curve_to_a_token(out):
    update = StoredUpdate(out / "updates/step-000001.safetensors")
    name, advantage = max(update.table("advantages").items(), key=lambda item: item[1])
    (trace,) = read_journal(out / "journals", name).traces
    with dashboard(out) as url, chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(url)
        click_step(settled(page), "Entropy", 0)
        expect(page.locator("tbody tr")).to_have_count(48, timeout=60_000)
        page.locator(".groups a").nth(int(name.split("-")[1])).click()
        expect(page.locator(".columns > section")).to_have_count(8)
        column = page.locator(".columns > section", has_text=name)
        assert advantage > 0 and column.locator(".diff .plus").first.inner_text().startswith("+")
        column.get_by_role("link", name=name).click()
        expect(page.locator(".message.user").first).to_contain_text("Reply with the fixed code.")
        page.get_by_role("link", name="tokens", exact=True).click()
        trained = settled(page).locator("pre.tokens .trained")
        expect(trained).to_have_count(int(trace.mask.sum()))
        trained.last.click()
        page.reload()  # The token has an address of its own.
        detail = settled(page).get_by_label("Token", exact=True)
        shown = dict(zip(detail.locator("dt").all_inner_texts(), detail.locator("dd").all_inner_texts(), strict=True))
    assert (int(shown["Id"]), int(shown["Position"])) == (trace.token_ids[-1], len(trace.token_ids) - 1)
    assert shown["Trained"] == "yes"
    for side, logprob in (("Sampler", trace.logprobs[-1]), ("Trainer", update.logprobs(name)[-1])):
        assert float(shown[side].split()[0]) == pytest.approx(math.exp(logprob), abs=2e-5)
