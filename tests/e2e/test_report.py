"""The report, in Chromium."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support.runs import metrics, train

from ds_latent.cli import main
from ds_latent.common import files
from ds_latent.common.errors import EXIT_REFUSED
from ds_latent.report.page import write_report
from ds_latent.runs.run_folder import read_lines

STORED = sorted(path.parent for path in (Path(__file__).parents[1] / "stored").glob("*/*/run.json"))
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
    page.context.close()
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
    rows = (
        {"step": n, "stage": 1, "reward": n % 2, f"extra/{HOSTILE}": 1} for n in range(1, steps + 1)
    )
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
    assert {value for _, value, _ in content["charts"][0]["series"][0]["points"]} == {0.5}
    assert "holds the rollouts of 40 of 10000 steps" in page.inner_text("#held")
    assert "step 1234 " in show(run, "--steps", "1234").locator(".group").first.inner_text()


def test_another_folder_is_refused(tmp_path, capsys):
    write_run(tmp_path / "rl", 1)
    assert main(["report", str(tmp_path)]) == EXIT_REFUSED
    assert f"not a run folder; it holds {tmp_path / 'rl'}" in capsys.readouterr().err


def evaluation(step, accuracy, stage=1, **more):
    common = {"split": "val", "count": 250, "n_thoughts": 2.0}
    return {"step": step, "stage": stage, "accuracy": accuracy, **common, **more}


def write_curves(run, rows, evaluations):
    run.mkdir(exist_ok=True)
    files.write_manifest(run / "run.json", 1, {"command": "sft"})
    (run / "metrics.jsonl").write_text(files.json_lines({"stage": 1} | row for row in rows))
    (run / "eval.jsonl").write_text(files.json_lines(evaluations))
    return run


def facts(page):
    captions, values = (page.locator(f"#facts {tag}").all_inner_texts() for tag in ("span", "b"))
    return dict(zip(captions, values, strict=True))


def chart(page, title):
    return page.locator("figure", has=page.get_by_role("img", name=title, exact=True))


def legend(figure):
    return [" ".join(row.split()) for row in figure.locator("figcaption div").all_inner_texts()]


def test_stages_the_best_step_and_each_value_under_its_own_step(show, tmp_path):
    rows = [{"step": n, "stage": 1 + (n > 301), "accuracy": n / 1000} for n in range(1, 601)]
    scores = [(0, 0.1, 1), (200, 0.9, 1), (400, 0.8, 2), (600, 0.7, 2)]
    page = show(write_curves(tmp_path, rows, [evaluation(*score) for score in scores]))
    assert facts(page).items() >= {
        ("curriculum stage", "1 → 2"),
        ("accuracy on 250 val problems, step 0 → 600", "10.0% → 70.0%"),
        ("best: 80.0% at stage 2", "step 400"),
    }
    figure = chart(page, "Accuracy")
    assert figure.locator(".stage").all_text_contents() == ["stage 1", "stage 2"]
    first, second = (band.bounding_box() for band in figure.locator(".stage rect").all())
    a_step = (first["width"] + second["width"]) / 600
    assert first["width"] == pytest.approx(301 * a_step, abs=0.1)
    best = figure.locator(".best").bounding_box()
    assert best["x"] + best["width"] / 2 == pytest.approx(first["x"] + 400 * a_step, abs=0.1)

    def legend_at(step):
        page.mouse.move(first["x"] + step * a_step, first["y"] + 50)
        return legend(figure)

    assert legend_at(510) == [
        "training, mean of steps 510\N{EN DASH}511, stage 2 accuracy 0.5105",
        "eval on val, step 600, stage 2 accuracy 0.7",
    ]
    assert legend_at(301)[0] == "training, mean of step 301, stage 1 accuracy 0.301"


def test_loss_terms_of_any_name_and_sign_stay_apart(show, tmp_path):
    terms = {"loss": 100, "text_loss": 1, "kl": 0.01, "my_own_loss": 1e-4, "stop_loss": None}
    rows = [{"step": n, **terms, "signed_loss": 2 - n} for n in (1, 2, 3)]
    rows[0]["kl"] = 0
    log, linear = chart(show(write_curves(tmp_path, rows, [])), "Loss").all()
    heading = "training, mean of step 3"
    assert legend(log) == [f"{heading} loss 100 text loss 1 my own loss 1e-4 kl 0.01"]
    assert legend(linear) == [f"{heading} signed loss -1"]
    assert log.locator(".level").all_text_contents() == ["1e-4", "0.01", "1", "100"]
    heights = sorted(curve.bounding_box()["y"] for curve in log.locator(".curve").all())
    gap = (heights[3] - heights[0]) / 3
    assert heights[1:3] == pytest.approx([heights[0] + gap, heights[0] + 2 * gap], abs=0.1)


def test_the_headline_compares_only_what_was_measured_twice(show, tmp_path):
    def headline(*evaluations):
        return facts(show(write_curves(tmp_path, [], evaluations)))

    start = evaluation(0, 0.652, seen=0, true_equations=None)
    found = headline(start)
    assert found["accuracy on 250 val problems, step 0"] == "65.2%"
    assert "→" not in str(found) and "left out" not in str(found)
    assert "true equations" not in show(tmp_path).inner_text("body")
    found = headline(start, evaluation(9, 0.7, count=100, seen=12))
    assert found["accuracy on 100 val problems, step 9"] == "70.0%"
    assert found["val problems left out: the model trained on them"] == "12"
    assert "accuracy" not in str(headline(evaluation(0, None), evaluation(9, None)))
    assert headline() == {"steps": "0", "minutes of training": "0.0"}


def test_the_starting_model_may_be_the_best(show, tmp_path):
    page = show(write_curves(tmp_path, [{"step": 1}], [evaluation(0, 0.6), evaluation(1, 0.5)]))
    assert facts(page)["best: 60.0% at stage 1, the starting model"] == "step 0"
    assert chart(page, "Accuracy").locator(".best").count() == 1


def test_filters_and_rows_agree_after_a_link_back_and_reload(show, tmp_path):
    page = show(write_run(tmp_path / "run", 12))

    def shows(rollouts, *filters):
        expect(page.locator(".rollout")).to_have_count(rollouts)
        assert [field.input_value() for field in page.locator("#filters [name]").all()] == [
            *filters
        ]

    page.select_option("#step", "")
    page.select_option("#verdict", "wrong")
    page.click("text=Show more")
    link = page.get_by_role("link", name="all 2 rollouts of this group").last
    link.click()
    shows(2, "12", "0", "", "")
    expect(page.locator(".rollout").first).to_be_in_viewport()
    page.go_back()
    shows(24, "", "", "wrong", "")
    expect(link).to_be_in_viewport()
    page.locator("#search").press_sequentially("1+2\n")
    shows(12, "", "", "wrong", "1+2")
    page.goto(write_report(tmp_path / "run", [1], tmp_path / "report.html").as_uri())
    shows(3, "1", "", "", "")
    for move in (page.go_back, page.reload):
        move()
        shows(12, "", "", "wrong", "1+2")
    page.go_back()
    shows(24, "", "", "wrong", "")
    page.goto(page.url.partition("#")[0] + "#step=13")
    shows(0, "13", "", "", "")
    assert page.inner_text("#step option:checked") == "13 (not in this report)"


def test_nothing_is_off_a_phones_screen(show, tmp_path):
    page = show(write_run(tmp_path / "run", 1))
    for width in (320, 390, 740):
        page.set_viewport_size({"width": width, "height": 700})
        edges = "nodes => nodes.map(node => node.getBoundingClientRect().right)"
        assert max(page.locator("body *").evaluate_all(edges)) <= width
        expect(page.locator(".reward").first).to_be_visible()


def test_only_a_false_equation_is_struck_out(show, tmp_path):
    run = write_run(tmp_path / "run", 1)
    thoughts = ["sold 48+24 = 72 clips", "sold 48+24 = 71 clips", "Every wumpus is red.", "x = y"]
    (run / "rollouts/1.jsonl").write_text(files.json_lines([line(1, 0, 0, "?", thoughts, "5")]))
    assert show(run).locator("#groups .false").all_inner_texts() == [thoughts[1]]


def test_stored_runs_give_whole_reports(show, tmp_path):
    for number, stored in enumerate(STORED):
        page = show(run := shutil.copytree(stored, tmp_path / str(number)))
        is_rl = stored.name.startswith("rl")
        stages = {row["stage"] for row in read_lines(run / "metrics.jsonl")}
        assert chart(page, "Accuracy").locator(".stage").count() == (0 if is_rl else len(stages))
        assert facts(page)["curriculum stage"] == ("2" if is_rl else "1 → 2")
        assert chart(page, "Reward" if is_rl else "Loss").count() == 1
        assert page.locator(".rollout").count() == (8 if is_rl else 0)


def test_runs_are_overlaid_with_a_band_over_seeds(on_ranks, recipe, browser, cli, tmp_path):
    changes = {"a": {}, "b": {"run.seed": 1}, HOSTILE.replace("/", ""): {"train.lr": 0.01}}
    for name, own in changes.items():
        on_ranks(1, train, "sft", recipe("sft", name, own))
    runs, out = [tmp_path / name for name in changes], tmp_path / "both.html"
    cli("report", *runs, runs[0], "--out", out)
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(out.as_uri())
    figure = page.locator("figure", has_text="Text loss")
    assert (figure.locator(".curve").count(), figure.locator(".band").count()) == (2, 1)
    first, second, faster = (metrics(run)[-1]["text_loss"] for run in runs)
    shown = [float(text) for text in figure.locator("figcaption b").all_inner_texts()]
    assert shown == pytest.approx([(first + second) / 2, faster], rel=1e-3)
    assert f"({min(first, second):.4g} to {max(first, second):.4g})" in figure.inner_text()
    differing = page.locator("#tables table").last
    assert differing.locator("th").all_text_contents()[1:] == ["a +1", runs[2].name]
    assert differing.locator("td").all_inner_texts() == ["train.lr", "0.001", "0.01"]
    assert (page.title(), page.locator("img").count(), faults) == ("3 runs", 0, [])
    page.close()

    assert "is not a run folder" in cli("report", runs[0], tmp_path, status=EXIT_REFUSED)
    assert "only the report of one" in cli("report", *runs, "--steps", 1, status=EXIT_REFUSED)
    cli("report", *STORED, "--out", out)
