"""The report, as a browser shows it."""

import base64
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import alignkit
from alignkit import UserError
from alignkit.evaluation.curves import COLOURS
from tests.support import runs, tiny

MARKUP = '<script>window.ran = true</script><img src="x" onerror="window.ran = true">{{ 7 * 7 }}'


@pytest.fixture
def no_curves():
    """Here they are drawn."""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, path):
    """Without the page's content security policy, so that escaping alone must hold."""
    page, fetched = browser.new_context(bypass_csp=True, offline=True).new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(Path(path).resolve().as_uri())
    assert fetched == [page.url] and page.evaluate("window.ran") is None
    return page


def test_markup_in_answers_prompts_and_names_is_shown_and_not_run(browser):
    answers = tiny.write_rows("a.jsonl", [{"completion": MARKUP}, {"completion": "so a b c d a b c d"}])
    alignkit.eval({MARKUP: answers}, [{"prompt": [tiny.user(MARKUP)]}, {"prompt": "go"}], out="e")
    page = opened(browser, "e/report.html")
    assert page.locator("script, img").count() == 0
    assert page.locator(".completions .text").first.inner_text() == MARKUP == page.locator("h4").first.inner_text()
    assert page.locator(".prompt").first.inner_text() == f"user: {MARKUP}"
    assert page.locator(".completions mark").last.inner_text() == " a b c d"


def test_runs_overlay_with_their_answers_dropped_rows_and_recipes(browser, recipe):
    rows = tiny.write_rows("rows.jsonl", [*tiny.pairs(8), {"prompt": "a", "chosen": "b", "rejected": "b"}])
    evaluation = {"metrics": ["length"], "decoder": {"max_new_tokens": 3}}
    options = {"data": {"train": rows, "eval": rows, "chat_template_kwargs": {"note": MARKUP}}, "eval": evaluation}
    alignkit.train(recipe, options)
    with runs.stopped_after(2):
        alignkit.train(recipe, options | {"method.beta": 0.5, "output_dir": "stopped"})
    assert Path("run/report.html").is_file()
    page = opened(browser, alignkit.report(["run", "stopped"]))
    text = page.locator("body").text_content()
    for expected in (
        "not finished, after 2 steps",
        "identical_answers",
        "rows.jsonl, line 9",
        "beta: 0.5",
        "length (n=9)",
    ):
        assert expected in text
    columns = page.locator(".completions").first.locator("h4").all_inner_texts()
    assert columns == ["run, before", "run", "references", "stopped"]
    assert page.locator("img").evaluate("image => image.naturalWidth") > 0
    drawing = base64.b64decode(page.locator("img").get_attribute("src").partition(",")[2]).decode()
    assert [colour in drawing for colour in COLOURS[:3]] == [True, True, False]


def test_another_file_or_folder_is_refused():
    alignkit.eval(tiny.write_rows("a.jsonl", [{"completion": "a"}]), [{"prompt": "go"}], out="e")
    Path("mine.html").write_text("mine")
    with pytest.raises(UserError, match="is no report"):
        alignkit.report("e", out="mine.html")
    with pytest.raises(UserError, match="is no run"):
        alignkit.report(".")
    with pytest.raises(UserError, match="on other rows"):
        alignkit.eval("a.jsonl", [{"prompt": "stop"}], out="e")
    assert Path("mine.html").read_text() == "mine"


def test_two_evaluations_of_one_name_both_show_their_answers():
    for name in ("first", "second"):
        tiny.write_rows("answers.jsonl", [{"completion": f"the {name} answer"}])
        alignkit.eval("answers.jsonl", [{"prompt": "a"}], out=name)
    page = alignkit.report(["first", "second"]).read_text()
    assert "the first answer" in page and "the second answer" in page and "second: answers.jsonl" in page
