import html as entities
import json
import math
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import sample_reports as samples

from detaudit.report.formats import charts, html
from detaudit.report.formats.charts import module_tree
from detaudit.report.model import Coverage, Growth, Layer, Status, Stretch
from detaudit.report.phrases import visible
from detaudit.terms import Phase

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --dump-dom"""

# The pages sit in frames that may not run scripts, and are measured from outside.
PROBE = """
function measure(frame) {
  const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
  const shown = () => all(".row").filter(row => row.checkVisibility()).map(row => row.innerText);
  const share = (inner, outer) => [(inner.x - outer.x) / outer.width, (inner.y - outer.y) / outer.height];
  const facts = {
    text: page.body.innerText,
    rows: shown(),
    tags: [...new Set(all("*").map(element => element.localName))],
    addresses: all("[src], [href]").map(element => element.getAttribute("src") ?? element.getAttribute("href")),
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    background: frame.contentWindow.getComputedStyle(page.body).backgroundColor,
    pictures: all("svg").filter(svg => svg.getBoundingClientRect().width > 100).map(svg => svg.ariaLabel),
    origins: all("path.origin:not([d=''])").map(
      path => share(path.getBoundingClientRect(), path.parentNode.getBoundingClientRect())),
  };
  page.querySelector("summary.row")?.click();
  return [frame.name, {...facts, rowsAfterClick: shown()}];
}
onload = () => document.body.textContent = JSON.stringify(
  Object.fromEntries([...document.querySelectorAll("iframe")].map(measure)));
"""


def large_report():
    def layer(index, phase):
        status = Status.ORIGIN if (index, phase) == (1500, Phase.FORWARD) else Status.INHERITED
        history = (Stretch(first=250, last=250, status=status), Stretch(first=251, last=999, status=Status.INHERITED))
        return Layer(module=f"body.{index}", module_type="Linear", phase=phase, status=status, history=history)

    return replace(
        samples.DIVERGED,
        layers=tuple(layer(index, phase) for phase in (Phase.FORWARD, Phase.BACKWARD) for index in range(2000)),
        first_step=250,
        growth=tuple(Growth(step=s, role="output", max_abs=1e-9 * 1.02**s, fraction=0.5) for s in range(250, 1000)),
        coverage=Coverage(steps=1000),
    )


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """What Chromium makes of each page, from one start of the browser."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    usual = html.dumps([samples.DIVERGED])
    documents = {
        "usual": (usual, "width:1200px"),
        "dark": (usual, "width:1200px;color-scheme:dark"),
        "phone": (usual, "width:380px"),
        "several": (html.dumps(samples.ALL), "width:1200px"),
        "hostile": (html.dumps(samples.with_text(samples.ALL)), "width:1200px"),
        "large": (html.dumps([large_report()]), "width:1200px"),
    }
    frames = [
        f'<iframe name="{name}" sandbox="allow-same-origin" style="{style}" srcdoc="{entities.escape(page)}"></iframe>'
        for name, (page, style) in documents.items()
    ]
    notebook = html.notebook_html(samples.with_text(samples.DIVERGED))
    frames.append(notebook.replace('sandbox=""', 'name="notebook" sandbox="allow-same-origin"'))
    folder = tmp_path_factory.mktemp("chromium")
    harness = folder / "harness.html"
    harness.write_text(f"<meta charset=utf-8><script>{PROBE}</script><body>{''.join(frames)}", encoding="utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}", harness.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=300).stdout
    return json.loads(entities.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_the_verdict_and_origins_come_first(pages):
    text = pages["usual"]["text"]
    order = [
        "FAILED",
        "5 of 5 runs",
        "pooled.index_put_(",
        "use index_add_",
        "starts and spreads",
        "runs agree",
        "2.13.0\n",
    ]
    places = [text.rindex(part) if part.endswith("\n") else text.index(part) for part in order]
    assert places == sorted(places)


def test_every_picture_is_drawn(pages):
    assert pages["usual"]["pictures"] == [
        "Where in the tensor the values differ",
        "Layers against steps, forward",
        "Layers against steps, backward",
        "Largest absolute difference against steps",
    ]


def test_the_origin_is_drawn_at_its_step_and_layer(pages):
    assert pages["usual"]["origins"] == [pytest.approx([2 / 20, 9 / 17], abs=0.01)]
    assert pages["large"]["origins"] == [pytest.approx([250 / 1000, 1500 / 2000], abs=0.01)]


def test_the_tree_opens_at_the_origin_and_collapses(pages):
    rows = pages["large"]["rows"]
    assert len(rows) < 10
    assert any("1500" in row and "origin" in row for row in rows)
    assert len(pages["large"]["rowsAfterClick"]) == 2


def test_light_and_dark(pages):
    light, dark = (sum(map(int, re.findall(r"\d+", pages[name]["background"]))) for name in ("usual", "dark"))
    assert dark < 100 < 700 < light


def test_nothing_is_fetched_and_nothing_scrolls_sideways(pages):
    assert pages["usual"]["addresses"] == []
    assert pages["several"]["addresses"] == [f"#audit-{number}" for number in range(1, 6)]
    assert [name for name, page in pages.items() if page["overflow"]] == []


@pytest.mark.parametrize("name", ["hostile", "notebook"])
def test_users_text_stays_text(pages, name):
    assert visible(samples.HOSTILE).replace("\\n", " ") in pages[name]["text"]
    assert set(pages[name]["tags"]) <= set(pages["several"]["tags"])
    assert not {"script", "img"} & set(pages[name]["tags"])


def test_several_audits_share_a_page(pages):
    text = pages["several"]["text"]
    assert "5 audits, 1 failed, 1 inconclusive, 1 at risk, 2 passed" in text
    assert "Traceback (most recent call last)" in text
    assert "not seen in these runs" in text


def test_a_large_audit_makes_a_small_page():
    page = html.dumps([large_report()])
    assert len(page) < 1_000_000
    assert sum(map(len, re.findall("<svg.*?</svg>", page, re.DOTALL))) < 50_000
    assert "a cell shows the worst of up to 17 layers and 5 steps" in page


def test_growth_is_on_a_log_scale():
    values = [0.0, 1e-8, 1e-6, 1e-4, math.inf]
    plot = charts.growth_plot([Growth(step=s, role="loss", max_abs=v, fraction=1) for s, v in enumerate(values)])
    assert plot.lines == {"loss": [(0, 100), (50, 50), (100, 0)]}
    assert plot.left_out == 1


def test_the_tensor_map_puts_the_last_dimension_across():
    picture = charts.tensor_map(replace(samples.ROUNDING, grid=((0, 0, 0.5), (0, 0, 0))))
    assert (picture.columns, picture.rows, picture.shades) == (3, 2, {1.0: "M2 0h1v1h-1z"})


def test_a_module_listed_twice_keeps_its_origin():
    origin = Layer(module="a", module_type="A", phase=Phase.FORWARD, status=Status.ORIGIN)
    (node,) = module_tree([origin, replace(origin, status=Status.INHERITED)]).children
    assert node.layers == {Phase.FORWARD: origin}
