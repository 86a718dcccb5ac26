import ast
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import requests
from playwright.sync_api import expect

from lodserve_kernels.registry import OPERATORS
from lodserve_server.transports.documents import PERCENTILES, percentiles
from support.console import MARKUP, PHONE, overflows, photo, upload
from support.server import Server

AWKWARD = """it's "$HOME" `id` \\n, a&b=c; #1 100% é😀 true"""
# The texts whose contrast with the nearest background is below WCAG's 4.5.
FAINT_TEXTS = """() => {
    const channels = colour => colour.match(/[\\d.]+/g).map(Number);
    const linear = c => c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4;
    const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b);
    const behind = element => {
        const colour = channels(getComputedStyle(element).backgroundColor);
        return colour[3] === 0 ? behind(element.parentElement) : colour;
    };
    return [...document.querySelectorAll("body *")].filter(element => {
        const hasText = [...element.childNodes].some(node => node.data?.trim());
        const pair = [channels(getComputedStyle(element).color), behind(element)].map(light);
        const contrast = (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
        return hasText && element.checkVisibility() && contrast < 4.5;
    }).map(element => element.textContent);
}"""


def run(page):
    with page.expect_response("**/v1/run/*") as reply:
        page.get_by_role("button", name="Run").click()
    return reply.value.json()["outputs"]


def outputs_of_shown_code(page, folder, **env):
    """Runs the curl command and the Python program."""
    found = []
    for language, command, parse in [
        ("curl", ["sh", "-c"], json.loads),
        ("Python", [sys.executable, "-c"], ast.literal_eval),
    ]:
        page.get_by_role("button", name=language).click()
        code = page.locator("#code").text_content()
        printed = subprocess.check_output([*command, code], cwd=folder, env=os.environ | env)
        found.append(parse(printed.decode())["outputs"])
    return found


def test_the_files_come_with_a_strict_policy(server):
    headers = requests.get(server.http_url).headers
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    for name in ("nosuch.js", "..%2Fconsole.py", "types.d.ts"):
        assert requests.get(f"{server.http_url}/console/{name}").status_code == 404


def test_every_operator_starts_with_a_call_that_works(visit):
    page = visit("run/echo")
    expect(page.locator("#result")).to_be_visible()
    for name in OPERATORS:
        with page.expect_response(re.compile(f"/v1/run/{name}($|\\?)")) as reply:
            page.evaluate("name => location.hash = `run/${name}`", name)
        assert reply.value.ok, (name, reply.value.text())


def test_a_tensor(visit, tmp_path):
    page = visit("run/sequence_softmax", viewport=PHONE)
    expect(page.locator("#result")).to_be_visible()
    page.get_by_label("X", exact=True).fill('{"data": [1, 1, 7.0], "lod": [[0, 2, 3]]}')
    outputs = run(page)
    expect(page.locator(".tensor tbody tr")).to_have_text(["000.5", "100.5", "211"])
    assert outputs_of_shown_code(page, tmp_path) == [outputs] * 2
    assert not overflows(page)

    page.get_by_label("X", exact=True).fill("[1,")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("X is not valid JSON")


def test_a_large_tensor_comes_from_a_file(visit, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(5000, dtype=np.float32) % 4322)
    page = visit("run/large")
    page.locator("[type=file]").set_input_files(tmp_path / "x.npy")
    expect(page.locator(".tensor td").last).to_have_text("4321")


def test_texts_and_every_kind_of_control(visit, tmp_path):
    page = visit("run/echo")
    page.get_by_label("Texts").fill(f"{AWKWARD}\nb\n\nc")
    page.get_by_role("slider", name="count").fill("7")
    page.get_by_role("checkbox", name="loud").check()
    page.get_by_role("combobox", name="mode").select_option("b")
    page.get_by_label("sizes").fill("3, 4")
    page.get_by_label("word").fill(AWKWARD)
    page.get_by_label("word").blur()
    attrs = {"count": 7, "loud": True, "mode": "b", "sizes": [3, 4], "word": AWKWARD}
    expect(page.locator("#result")).to_contain_text(repr(sorted(attrs.items())))
    expect(page.locator("#progress")).to_be_empty()
    outputs = run(page)
    assert (outputs["Out"]["data"], outputs["Out"]["lod"]) == ([AWKWARD, "b", "c"], [[0, 2, 3]])
    assert outputs_of_shown_code(page, tmp_path) == [outputs] * 2


@pytest.mark.parametrize(("target", "shown"), [("boxes", "green60%"), ("rank", "second25%")])
def test_the_shown_code_sends_the_photo(visit, tmp_path, target, shown):
    page, file = visit(f"run/{target}"), photo(name=f"{AWKWARD}.png")
    (tmp_path / file["name"]).write_bytes(file["buffer"])
    upload(page, file)
    expect(page.locator("#result")).to_contain_text(shown)
    assert outputs_of_shown_code(page, tmp_path) == [run(page)] * 2


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_markup_stays_legible_text(visit, scheme):
    page = visit("run/boxes", refusals=[400], color_scheme=scheme)

    def check(*places):
        for place in places:
            expect(page.locator(place).first).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
        assert page.evaluate(FAINT_TEXTS) == []

    upload(page, photo(name=MARKUP))
    check("#overlay", ".label", "#doc", "#attrs", ".chooser")
    page.get_by_role("link", name="echo").click()
    page.get_by_label("Texts").fill("refuse")
    page.keyboard.press("Control+Enter")
    check("#error")
    page.get_by_role("link", name="Status").click()
    check(".pipeline .alert:not(.warning)")


def test_the_keyboard_is_enough(visit):
    page = visit("run/echo")
    expect(page.locator("#result")).to_be_visible()

    def tab_to(control):
        for _ in range(8):
            page.keyboard.press("Tab")
            if control.evaluate("control => control === document.activeElement"):
                return expect(control).to_have_css("outline-style", "solid")
        pytest.fail(f"{control} is too many tab stops away")

    tab_to(page.get_by_role("searchbox", name="Search targets"))
    page.keyboard.type("boxes")
    expect(page.get_by_role("link", name="echo")).to_have_count(0)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("boxes")
    tab_to(page.get_by_role("button", name="Choose a photo"))
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    chooser.value.set_files(photo())
    expect(page.locator(".box")).to_have_count(2)
    tab_to(page.get_by_role("button", name="Copy"))
    tab_to(page.get_by_role("slider", name="threshold"))
    page.keyboard.press("End")
    expect(page.locator(".box")).to_have_count(0)


def test_a_token_is_asked_for(visit, tmp_path):
    token, urls = "0123456789abcdef" * 2, []
    (tmp_path / "tokens").write_text(token)
    with Server("--http-port", 0, "--token-file", tmp_path / "tokens") as server:
        page = visit(url=server.http_url, viewport=PHONE, refusals=[401])
        page.on("request", lambda request: urls.append(request.url))
        field = page.get_by_label("Token", exact=True)
        expect(field).to_be_focused()
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Try again").click()
        field.fill("wrong")
        field.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The server refused that token.")
        field.fill(token)
        field.press("Enter")
        expect(page.locator("#result")).to_be_visible()
        page.reload()
        expect(page.locator("#result")).to_be_visible()
        assert outputs_of_shown_code(page, tmp_path, LODSERVE_TOKEN=token) == [run(page)] * 2
        assert token not in "".join([*urls, page.url, page.content()])
        assert not overflows(page)
        page.get_by_role("button", name="Forget token").click()
        expect(field).to_be_visible()
        page.close()  # A page that outlives its server logs a refused connection.


def test_the_status_follows_the_calls(visit, client):
    page = visit("status", viewport=PHONE)
    version = next(each.version for each in client.status().pipelines if each.name == "echo")
    expect(page.locator(".pipeline", has_text="echo").first).to_contain_text(version)
    expect(page.locator(".pipeline", has_text="wrong")).to_contain_text("broken")
    expect(page.locator("#workers tbody tr")).to_have_count(len(client.status().workers))
    expect(page.locator(".tile", has_text="Memory")).to_contain_text(re.compile(r"[1-9][\d.]* MiB"))
    for _ in range(20):
        client.run("sigmoid", {"X": [1.0]})
    cells = page.locator("#calls tr", has_text="sigmoid").locator("td")
    expect(cells.nth(1)).to_have_text(re.compile("[1-9]"))
    expect(cells.nth(4)).to_have_text(re.compile(r"[\d.]+ [µm]?s"))
    assert not overflows(page)


def test_percentiles_are_those_of_the_command_line(visit):
    counts, bounds = [0, 50, 46, 0, 4], [0.001, 0.002, 0.004, 0.008]
    found = visit().evaluate(
        """async ([shares, counts, bounds]) => {
            const {percentile} = await import("/console/activity.js");
            return shares.map(share => percentile(share, counts, bounds));
        }""",
        [list(PERCENTILES.values()), counts, bounds],
    )
    assert found == pytest.approx(list(percentiles(counts, bounds).values()))
