import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectrl import RunError, compare, resume, search
from reflectrl.evaluation import traces
from reflectrl.reports import progress as curve
from reflectrl.reports.html import Page, render
from reflectrl.reports.progress import shorten
from reflectrl.reports.tensorboard import TensorBoardLogger
from reflectrl.runs.blocks import (
    Alert,
    Chart,
    Code,
    Columns,
    Figures,
    Fold,
    Paragraph,
    Picture,
    Section,
    Series,
    Stack,
    Table,
)
from reflectrl.studies.report import report
from reflectrl.studies.study import study

TAG = '</pre><script>document.title="ran"</script><img src="data:," onerror="document.title=1">'


def page_of(*blocks):
    return render(Page("search", "title", {}, [Section("section", blocks)]))


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    def model(messages):
        gain = 2 if "Proposal" in messages[0]["content"] else 0
        return json.dumps({"params": [0, 0, 0, 0, 0, 1, 0, gain, 0, 0], "reason": TAG})

    options = {"iterations": 2, "rollouts": 2, "warmup": 3, "max_steps": 60, "heldout_episodes": 3}
    prices = {"prompt_price": 1, "completion_price": 2}
    return search("CartPole", method="r2po", model=model, out=tmp_path_factory.mktemp("run"), **options, **prices)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def visit(browser, path):
    """Open the page with every fold open, and check what must hold for any page at both widths."""
    page, requests = browser.new_page(offline=True, bypass_csp=True), []  # the escaping must hold by itself
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.resolve().as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [url for url in requests if not url.startswith("data:")] == [path.resolve().as_uri()]
    assert page.locator("script, [onerror]").count() == 0
    assert "reflectrl" in page.title()
    return page


@pytest.mark.slow
def test_a_runs_page_in_a_browser(browser, cartpole):
    page = visit(browser, report(cartpole.folder))
    assert page.locator("dt").first.inner_text() == "Held-out return"
    assert float(page.locator("dd").first.inner_text()) == pytest.approx(cartpole.heldout_return, rel=1e-3)
    assert page.locator("section", has_text="Learning curve").locator(".legend li").all_inner_texts() == [
        "model, searching",
        "model, as critic",
        "warm-up",
        "doing nothing",
        "best so far",
    ]
    assert page.locator("img").evaluate("image => image.naturalWidth") > 0
    text = page.inner_text("main")
    for part in (json.dumps(TAG), "*pole_angle", "pole_angular_velocity in score(push_right): 0 → 2", "revision kept"):
        assert part in text
    assert "Median episode" in text
    assert f"{cartpole.cost:.4g}" in text


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_controller_at_work_in_a_browser(browser, plant):
    scenario = {"tight": {}, TAG: {"leak": 0.2}}
    options = {"limit": "level <= 2.5", "scenario": scenario, "model": "none", "episodes": 200, "heldout_episodes": 9}
    result = search("tank.toml", start="slow.py", workers=1, **options)
    page = visit(browser, report(result.folder))
    assert page.locator("h2").all_inner_texts()[:2] == ["Result", "The controller at work"]
    median, worst = page.locator(".stack").all()[:2]
    assert median.locator("figcaption").all_inner_texts() == ["level", "valve", "reward"]
    assert worst.locator(".legend").first.inner_text().split() == ["start", "result", "level_setpoint", "limit"]
    assert (
        worst.bounding_box()["y"] > median.bounding_box()["y"]
        and median.locator(".frame").first.bounding_box()["width"] > 220
    )
    page.set_viewport_size({"width": 1280, "height": 800})
    assert worst.bounding_box()["y"] == median.bounding_box()["y"]
    text = page.inner_text("main")
    for part in (TAG, "minutes", "Time in saturation", "Sensitivity", "1. the start", "Score against size", "GAIN"):
        assert part in text

    pair = visit(browser, report(result.folder, "fast.py", episodes=5))
    assert compare(result.folder, "fast.py", episodes=5)["verdict"] in pair.inner_text("main")
    own = visit(browser, report("fast.py", task="tank.toml", limit="level <= 1", episodes=5))
    assert own.locator(".warning").inner_text().startswith("The limits were not kept: 5 of 5")


def test_a_page_lists_the_protections_that_the_result_keeps(without_replays, cartpole, out):
    shutil.copytree(cartpole.folder, out)
    assert "Protections" not in report(out).read_text(encoding="utf-8")
    (out / "summary.json").write_text(json.dumps(cartpole.summary | {"protections": ["level > 9"]}))
    section = report(out).read_text(encoding="utf-8").partition("Protections</h2>")[2].partition("</section>")[0]
    assert "level &gt; 9" in section


def test_a_trace_keeps_its_peaks_and_a_curve_its_top():
    values = np.random.default_rng(0).random(100_000)
    values[54_321] = 7
    kept = traces._thinned(values, 0)
    assert len(kept["steps"]) < 500 and kept["values"][kept["steps"].index(54_321)] == 7
    assert -20 < curve._floor(np.array([-1e9, -1e6, -5, -4, -3, -2, -1]), [-1]) < -5


@pytest.mark.slow
def test_a_studys_page_in_a_browser(browser, study_file, out, guesser):
    text = 'tasks = ["Nim", "Maze"]\nseeds = [0, 1]\nepisodes = 40\nrollouts = 4\nheldout_episodes = 5'
    study(study_file(text), out=out, model=guesser, methods=["three-traj", {"method": "random", "label": TAG}])
    page = visit(browser, out / "report.html")
    assert page.locator("path.band").count() == 4
    assert "salience regressions" in page.locator(".legend li").all_inner_texts()
    assert TAG in page.locator("th").all_inner_texts()


def test_every_block_escapes_its_text():
    charts = [Chart(TAG, TAG, TAG, [Series(TAG, x, [1], style)] * 2) for x, style in (([TAG], "bars"), ([1], "line"))]
    code = [Code(TAG, TAG), Code(f"+{TAG}", diff=True)]
    code += [Alert(TAG), Stack(TAG, [])]
    blocks = [Paragraph(TAG), Figures({TAG: TAG}), Table([TAG], [[TAG]], TAG), Picture(b"", TAG), *charts, *code]
    html = render(Page(TAG, TAG, {TAG: TAG}, [Section(TAG, [Fold(TAG, [Columns(blocks)])])], TAG))
    assert "<script" not in html
    assert 'onerror="' not in html


@given(
    st.lists(st.floats(-1e100, 1e100) | st.sampled_from([np.nan, np.inf]), max_size=5),
    st.sampled_from(["line", "steps", "points", "bars"]),
)
def test_any_numbers_can_be_drawn(heights, style):
    chart = Chart("chart", "x", "y", [Series("a", range(len(heights)), heights, style, (heights, heights))])
    drawing = page_of(chart).partition("<main>")[2]
    assert "nan" not in drawing
    assert ("Nothing to draw" in drawing) == (not np.isfinite(heights).any())


def test_a_chart_of_very_many_points_stays_small():
    heights = np.random.default_rng(0).random(200_000)
    series = [Series(style, np.arange(len(heights)), heights, style) for style in ("line", "points")]
    assert len(page_of(Chart("chart", "x", "y", series))) < 300_000


@given(st.text(), st.integers(60, 200))
def test_shortened_text_fits_whatever_its_characters(text, room):
    assert (
        len(page_of(Code(shorten(text * 50, room))).encode(errors="replace"))
        <= len(page_of(Code("")).encode()) + room + 5
    )


@pytest.mark.slow
def test_a_thousand_long_iterations_stay_under_ten_megabytes(cartpole, out):
    shutil.copytree(cartpole.folder, out)
    entries = [json.loads(line) for line in (out / "journal.jsonl").read_text().splitlines()]
    story = next(entry for entry in entries if entry["kind"] == "iteration")
    calls = [entry for entry in entries if entry["kind"] == "call"][:2]
    with (out / "journal.jsonl").open("a") as journal:
        for number in range(3, 1001):
            lines = "\n".join(f"<{number}> → {line} " * 20 for line in range(20))
            for call in calls:
                long = {"messages": [{"role": "user", "content": lines}], "text": f"reply {number} {lines}"}
                print(json.dumps(call | {"data": call["data"] | long}), file=journal)
            print(json.dumps(story | {"data": story["data"] | {"iteration": number}}), file=journal)
    html = report(out).read_bytes()
    assert len(html) < 10_000_000
    assert all(b"reply %d " % number in html for number in (3, 500, 501, 1000))


def test_an_unfinished_run_shows_what_it_has(cli, out, guesser):
    replies = []

    def failing(messages):
        replies.append(guesser(messages))
        return replies[-1] if len(replies) < 4 else 1 / 0

    with pytest.raises(RunError):
        search("Nim", method="r2po", model=failing, out=out)
    assert cli("report", out).stdout.strip() == str(out / "report.html")
    html = (out / "report.html").read_text(encoding="utf-8")
    for part in ("This run is unfinished", "Best policy so far", "Iteration 2 · not finished", "take_"):
        assert part in html


def test_several_runs_share_a_page_and_no_other_file_is_overwritten(cli, tmp_path):
    folders = [search("Nim", method=method, episodes=60, out=tmp_path / method).folder for method in ("cma", "random")]
    assert cli("report", *folders).status == 0
    assert "Side by side" in (tmp_path / "report.html").read_text(encoding="utf-8")
    refused = cli("report", folders[0], "--out", folders[0] / "policy.json")
    assert (refused.status, "not a reflectrl report" in refused.stderr) == (2, True)
    assert cli("report", tmp_path / "nothing").status == 2


def test_the_page_of_auto_shows_its_calls_and_its_numeric_iterations(without_replays, out, guesser):
    result = search("MountainCar", model=guesser, episodes=250, max_steps=20, heldout_episodes=0, out=out)
    html = report(out).read_text(encoding="utf-8")
    assert html.count("<h3>Reply</h3>") == result.model_calls > 0
    assert "iterations without a model call" in html
    assert "There is no held-out score" in html


def test_a_resumed_run_logs_each_iteration_once(out, guesser):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logger = TensorBoardLogger()

    def interrupt(event):
        logger(event)
        if event.kind == "iteration" and event.data["iteration"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search("Nim", method="props", model=guesser, iterations=4, rollouts=3, out=out, callback=interrupt)
    resume(out, model=guesser, callback=logger)
    logs = accumulator.EventAccumulator(str(out / "tensorboard")).Reload()
    assert sorted(point.step for point in logs.Tensors("search/best")) == [3, 6, 9, 12]
    assert sorted(point.step for point in logs.Tensors("calls/prompt_tokens")) == [1, 2, 3, 4]
    assert len(logs.Tensors("summary/heldout_return")) == 1
