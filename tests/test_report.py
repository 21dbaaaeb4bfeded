"""The report, in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from support.runs import metrics, train

from ds_latent.cli import main
from ds_latent.common import files
from ds_latent.common.errors import EXIT_REFUSED

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"><!-- $content \u2028"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def show(browser):
    """The report of a run, which must raise no error and fetch nothing."""
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.url.endswith("report.html") or faults.append(r.url))

    def open_report(run, *words):
        assert main(["report", str(run), *words]) == 0
        page.goto((run / "report.html").as_uri())
        return page

    yield open_report
    assert faults == []


@pytest.mark.parametrize("command", ["sft", "rl"])
def test_a_live_run_shows_its_curves_and_rollouts(on_ranks, recipe, show, tmp_path, command):
    run = tmp_path / "run"
    on_ranks(1, train, command, recipe(command), 3)
    last = metrics(run)[-1]
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    page = show(run)
    titles = set(page.locator("figure h3").all_inner_texts())
    assert {"Accuracy", "Thoughts used", "Seconds a step, by phase"} <= titles
    legend = page.locator("figure", has_text="Gradient norm").locator("figcaption b").inner_text()
    assert float(legend) == pytest.approx(last["grad_norm"], rel=1e-2)
    assert page.locator(".rollout").count() == (16 if command == "rl" else 0)


def line(step, place, sample, question, thoughts, answer):
    return {
        **{"uid": f"{step}-{place}_{sample}_0", "input": question, "gts": "5", "n_latents": 4},
        **{"thoughts": thoughts, "output": f"### {answer}", "accuracy": float(answer == "5")},
        **{"score": 1.5, "advantage": 0.5, f"reward/{HOSTILE}": 0.25},
    }


def write_run(run, steps):
    (run / "rollouts").mkdir(parents=True)
    files.write_manifest(run / "run.json", 1, {"command": "rl"})
    rows = ({"step": n, "reward": n % 2, f"extra/{HOSTILE}": 1} for n in range(1, steps + 1))
    (run / "metrics.jsonl").write_text(files.json_lines(rows))
    (run / "config.yaml").write_text(HOSTILE)
    for step in range(1, steps + 1):
        rollouts = [
            line(step, 0, 0, "1+2+2", ["<<1+2=3>>", "<<9-1=7>>", "<<3+2=5>>"], "5"),
            line(step, 0, 1, "1+2+2", None, "4"),
            line(step, 1, 0, HOSTILE, [HOSTILE], HOSTILE),
        ]
        (run / f"rollouts/{step}.jsonl").write_text(files.json_lines(rollouts))
    return run


def test_the_browser_marks_filters_and_keeps_text_as_text(show, tmp_path):
    page = show(write_run(tmp_path / "run", 3))
    assert page.locator("#groups .used").all_inner_texts() == ["<<1+2=3>>", "<<3+2=5>>"]
    assert page.locator("#groups .false").first.inner_text() == "<<9-1=7>>"
    assert page.locator(".group h3").last.text_content() == HOSTILE
    assert (page.locator("img").count(), page.title()) == (0, f"{tmp_path.name}/run")

    def shown():
        return page.locator(".rollout").count()

    page.select_option("#verdict", "wrong")
    assert shown() == 2
    page.select_option("#step", "")
    assert shown() == 6
    page.fill("#search", "ONERROR")
    assert shown() == 3
    page.select_option("#group", "0")
    assert shown() == 0


def test_ten_thousand_steps_make_a_small_page(show, tmp_path):
    run = write_run(tmp_path / "run", 10_000)
    page = show(run)
    assert (run / "report.html").stat().st_size < 100_000
    content = json.loads(page.locator("#content").text_content())
    assert [content["steps"][end]["step"] for end in (0, -1)] == [1, 10_000]
    assert {value for _, value in content["charts"][0]["series"][0]["points"]} == {0.5}
    assert "step 1234 " in show(run, "--steps", "1234").locator(".group").first.inner_text()


def test_another_folder_is_refused(tmp_path, capsys):
    write_run(tmp_path / "rl", 1)
    assert main(["report", str(tmp_path)]) == EXIT_REFUSED
    assert f"not a run folder; it holds {tmp_path / 'rl'}" in capsys.readouterr().err
