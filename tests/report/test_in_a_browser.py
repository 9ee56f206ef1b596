import json

import pytest

import reshelve
from fixtures.support import Share

SCRIPT = "<script>document.title='run'<"
NAMES = [
    # The slash of a closing tag comes from the path.
    f"{SCRIPT}/script><img src=x.png>",
    "<!--<script>/\"'&amp;",
    "invoice\u202efdp.exe/a\nb",
    f"{'W' * 250}/{'W' * 250}",
]


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    share = Share(tmp_path_factory.mktemp("browser"))
    share.put(dict.fromkeys(NAMES, "x" * 9000))
    share.put({f"Plans/{n}/plan.txt": "y" * 900 * n for n in range(1, 13)})
    share.put({"Plans/12/staff.txt": "pat@example.org"})
    reshelve.scan(share.source, pii=True, history=share.history)
    return reshelve.History(share.history).report(out=share.folder / "page.html").as_uri()


@pytest.fixture
def page(browser, report_url):
    resize_viewport(browser, 1200)
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get(report_url)
    yield browser
    # Script errors and Content Security Policy violations are both logged.
    assert browser.get_log("browser") == []


def resize_viewport(browser, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def find_elements(page, selector):
    return page.find_elements("css selector", selector)


def get_visible_texts(page, selector):
    return [text for element in find_elements(page, selector) if (text := element.text)]


def test_page_makes_no_other_requests(page, report_url):
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    requests = [
        event["params"]["request"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    ]
    assert [request["url"] for request in requests] == [report_url]


def test_content_security_policy_blocks_injected_script(page):
    page.execute_script(
        """const script = document.createElement('script');
        script.text = 'window.ran = 1';
        document.body.append(script)"""
    )
    assert page.execute_script("return window.ran") is None
    assert "Content Security Policy" in page.get_log("browser")[0]["message"]


def test_file_names_are_escaped(page):
    find_elements(page, ".block:has(#largest) .more")[0].click()
    names = get_visible_texts(page, "#largest td:first-child")
    assert {*NAMES[:2], "invoice\\u202efdp.exe/a\\nb"} < set(names)
    assert SCRIPT in get_visible_texts(page, ".tiles bdi")
    assert page.title.startswith("Scan of share")
    assert not find_elements(page, "img")


def test_keyboard_sorts_all_table_rows_by_value(page):
    size_selector = "#largest td:last-child"
    heading = find_elements(page, "#largest th:last-child")[0]
    button = find_elements(heading, "button")[0]
    button.send_keys("\n")
    assert get_visible_texts(page, size_selector)[:2] == ["10.8 kB", "9.9 kB"]
    button.send_keys("\n")
    assert get_visible_texts(page, size_selector)[:3] == ["15 B", "900 B", "1.8 kB"]
    assert (len(get_visible_texts(page, size_selector)), heading.get_attribute("aria-sort")) == (
        10,
        "ascending",
    )


def test_treemap_is_proportional_and_expands_directories(page):
    def measure_area_fraction():
        tile, container = (
            find_elements(page, selector)[0].rect for selector in (".tiles button", ".tiles")
        )
        return tile["width"] * tile["height"] / (container["width"] * container["height"])

    assert measure_area_fraction() == pytest.approx(70_215 / 106_215, abs=0.01)
    find_elements(page, "input[value=files]")[0].click()
    assert measure_area_fraction() == pytest.approx(13 / 17, abs=0.01)
    find_elements(page, ".tiles button")[0].send_keys("\n")
    assert get_visible_texts(page, ".trail bdi") == ["All folders", "Plans"]
    assert len(find_elements(page, ".tiles button")) == 12
    assert page.switch_to.active_element.get_attribute("aria-current") == "location"
    find_elements(page, ".trail button")[0].click()
    assert len(find_elements(page, ".tiles button")) == 5


def test_no_element_overflows_narrow_viewport(page):
    resize_viewport(page, 375)
    page.refresh()
    for button in find_elements(page, ".more"):
        button.click()
    overflow_script = """return [...document.querySelectorAll('html, .scroll, .card')]
        .filter(e => e.scrollWidth > e.clientWidth).map(e => e.outerHTML.slice(0, 80))"""
    assert page.execute_script(overflow_script) == []
