"""The report in Chromium, as a reader uses it."""

import json
import math
from urllib.parse import quote

import pytest

import lessjob
from tests import ranked, tiny
from tests.report.browser import chromium
from tests.report.html_report import run_command

IDS = "#rows tbody .labels code"
SHOWN = "[data-method]:not([hidden])"


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_model):
    job = ranked.copy(tmp_path_factory.mktemp("read") / "run", tmp_path_factory, tiny_model)
    tiny.run_job(job, *ranked.EVALUATE, "evaluate.seeds=1", "evaluate.top=2,4", until="evaluate")
    return job


@pytest.fixture(scope="module")
def _browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def url(job):
    return (job.parent / "store/results/skills/report.html").as_uri()


@pytest.fixture
def page(_browser, url):
    _browser.open(url)
    return _browser


def ranking(job, method, rule):
    return (job.parent / f"store/results/skills/{method}/rankings/by_{rule}.txt").read_text().splitlines()


def test_by_keyboard_a_reader_ranks_by_any_method_and_subtask_and_a_reload_keeps_that(page, job):
    assert page.all(IDS) == ranking(job, "combined", "balanced")[:25]
    page.press("Tab")
    page.press("ArrowRight")
    assert set(page.all(SHOWN, "dataset.method")) == {"whitened"}
    page.focus("th button[value='subtask:lists']")
    page.press("Enter")
    assert page.all(IDS) == ranking(job, "whitened", "lists")[:25]
    assert set(page.all(".lead", "dataset.subtask")) == {"lists"}

    page.open(page.js("location.href"))
    assert (page.all(IDS), page.all("[name=method]:checked", "value")) == (
        ranking(job, "whitened", "lists")[:25],
        ["whitened"],
    )


def read_ranks(page):
    return dict(zip(page.all(IDS), map(int, page.all("#rows td.rank")), strict=True))


def read_lead_scores(page):
    return [float(text.replace("−", "-")) for text in page.all("#rows .lead")]


def test_the_bottom_shows_the_scores_and_passages_that_it_is_sorted_by(page, url, job):
    page.open(f"{url}#method=activations&end=bottom&rule=subtask:lists")
    bottom = lessjob.select(job, 25, method="activations", rule="lists", bottom=True, keep_duplicates=True)
    ranks = read_ranks(page)
    assert set(ranks) <= set(bottom.ids) and next(iter(ranks)) == bottom.ids[0]
    assert read_lead_scores(page) == sorted(read_lead_scores(page))
    selected_scores = {row["less_id"]: row["per_subtask"]["lists"] for row in bottom.scores}
    unit = 10.0 ** round(math.log10(selected_scores[bottom.ids[0]] / read_lead_scores(page)[0]))
    assert read_lead_scores(page) == pytest.approx([selected_scores[i] / unit for i in ranks], abs=0.006)
    assert ranks == {row_id: ranking(job, "activations", "lists").index(row_id) for row_id in ranks}

    lines = (job.parent / "store/results/skills/passages.jsonl").read_text().splitlines()
    worst = {line["less_id"]: line["worst"]["lists"] for line in map(json.loads, lines)}
    marks = page.all("#rows tbody tr", "querySelector('mark')?.textContent")
    marked = {row_id: mark for row_id, mark in zip(ranks, marks, strict=True) if mark}
    assert marked and marked == {row_id: worst[row_id] for row_id in marked}


@pytest.mark.parametrize("method", ["combined", "bm25"])
def test_under_max_the_bold_scores_descend(method, page, url):
    page.open(f"{url}#method={method}&rule=max")
    assert read_lead_scores(page) == sorted(read_lead_scores(page), reverse=True)


def test_a_chosen_subtask_gives_its_own_rank_and_explanation(page, url, job, cli):
    best_id = lessjob.select(job, 1).ids[0]
    for subtask in ("lists", "shouts"):
        page.open(f"{url}#method=combined&rule=subtask:{subtask}&search={best_id}")
        assert read_ranks(page)[best_id] == ranking(job, "combined", subtask).index(best_id)
        page.js("document.querySelector('#rows details').open = true")
        page.until("!!document.querySelector('#rows .why')")
        assert f"for {subtask};" in page.all("#rows .why p")[0]

    last_id = ranking(job, "bm25", "balanced")[-1]
    page.open(f"{url}#method=bm25&rule=subtask:{quote(ranked.SUBTASK)}&search={quote(last_id)}")
    page.js("document.querySelector('#rows details').open = true")
    page.until("!!document.querySelector('#rows .why pre')")
    printed = run_command(cli, page.all("#rows .why pre")[0]).stdout
    assert printed.startswith(last_id) and f"for {ranked.SUBTASK}" in printed


def test_a_large_pool_with_long_subtask_names_has_every_rank_and_whole_names(_browser, tmp_path, tiny_model):
    job = tiny.write_job(tmp_path, tiny_model(), pool_rows=240, methods=["bm25"])
    names = [f"refuses_harmless_requests_about_{topic}" for topic in ("chemistry", "medicine", "law")]
    targets = zip(names, ("otter", "heron maple", "unmatched"), strict=True)
    tiny.write_jsonl(
        tmp_path / "targets.jsonl",
        [{"prompt": "Ask", "completion": text, "subtask": name} for name, text in targets],
    )
    tiny.run_job(job)
    url = (tmp_path / "store/results/skills/report.html").as_uri()
    _browser.open(f"{url}#rule=subtask:{names[0]}&search=add")
    ranks = read_ranks(_browser)
    assert len(ranks) == 25
    assert ranks == {row_id: ranking(job, "bm25", names[0]).index(row_id) for row_id in ranks}
    assert _browser.all("#rows th button") == sorted(names)
    clipped = "[...document.querySelectorAll('th, th *')].filter((e) => e.scrollWidth > e.clientWidth + 1)"
    assert _browser.js(f"{clipped}.length") == 0

    _browser.js(f"location.hash = 'rule=subtask:{names[2]}&search='")
    _browser.until("!document.querySelector('#rows tbody tr')")
    assert _browser.all("#count") == ["No matches."]


def test_showing_more_keeps_open_rows_and_the_focus_in_sight(page, job):
    page.focus("#rows summary")
    page.press("Enter")
    page.until("!!document.querySelector('#rows .why span[style*=background]')")
    page.focus("#more")
    page.press("Enter")
    assert (page.all(IDS), len(page.all("details[open]"))) == (ranking(job, "combined", "balanced"), 1)
    assert page.js("document.activeElement.querySelector('code').textContent") == page.all(IDS)[25]
    for _ in range(20):
        page.press("Tab", shift=True)
        tops = (
            "[document.activeElement, document.querySelector('header')].map((e) => e.getBoundingClientRect())"
        )
        assert page.js(f"(([row, header]) => row.top >= header.bottom)({tops})")


def test_search_puts_an_exact_id_first_and_markup_stays_text(page):
    page.type("#search", "copy")
    assert page.all(IDS)[0] == "copy"
    page.type("#search", "ONERROR cafe")
    assert page.all(IDS) == ["<u>markup</u>"]
    page.focus("#rows summary")
    page.press("Enter")
    page.until("!!document.querySelector('.turns')")
    assert page.all(".turns dd")[:2] == ["Say it", ranked.MARKUP]
    assert not page.all("img, u, #bold, #slanted, [src], [href]:not([href^='#'])")
    assert (len(page.all("script")), page.js("document.title")) == (2, "skills · tiny · lessjob")
    assert not page.js("performance.getEntriesByType('resource').length")
    text = page.js("document.body.innerText")
    assert all(part in text for part in (ranked.TRAIT, ranked.SUBTASK, "How many rows?", "a held-out row: 2"))


def test_a_phone_shows_the_method_and_a_score_with_no_sideways_scrolling(page, url):
    page.open(url, 360, 640)
    assert page.js("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0
    assert all(page.all("#method, #rows .lead", "offsetWidth"))
    assert sum(map(bool, page.all(f"{SHOWN} svg path.dots, {SHOWN} svg path.bars", "getBBox().width"))) >= 12


def test_random_weights_are_named_and_each_suggested_command_runs(
    page, cli, monkeypatch, in_process, tmp_path
):
    assert page.all(f"{SHOWN} .headline.bad") == page.all(f"{SHOWN} .headline")
    assert "weights look random" in page.all(f"{SHOWN} .headline")[0]
    monkeypatch.chdir(tmp_path)
    commands = page.all(f"#next {SHOWN} pre")
    assert [command.split()[1] for command in commands] == ["explain", "evaluate", "select"]
    for command in commands:
        run_command(cli, command)
