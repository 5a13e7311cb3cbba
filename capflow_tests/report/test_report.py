import shutil

import numpy as np
from PIL import Image

from capflow.exports.report.page import write_report
from capflow_tests.building import build
from capflow_tests.scenes import records, write_json, write_pictures

MARKUP = [
    "</script><script>document.title = 'ran'</script>",
    "<img src=x onerror=\"document.title = 'ran'\"> <!-- open",
    "![x](http://127.0.0.1:9/x.png) =SUM(A1)",
]


def test_the_report_works_offline_and_captions_stay_text(tmp_path, page):
    photos = write_pictures(tmp_path / "photos", range(40))
    shutil.copy(photos / "0.png", photos / "39.png")
    content = records(range(40), split=lambda n: "train" if n < 30 else "test")
    folder = build(
        tmp_path / "data", captions=[write_json(tmp_path / "c.json", content)], images=[photos], image_size=32
    )
    content[5]["captions"] = MARKUP
    write_json(tmp_path / "c.json", content)
    build(folder, max_length=8)

    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda fault: problems.append(fault))
    page.on("console", lambda message: problems.append(message.text))
    page.goto((folder / "report.html").as_uri())
    assert page.locator("#splits tr").all_inner_texts()[1].split()[:2] == ["train", "30"]
    assert page.locator("#lengths .cut").count() > 0
    assert page.locator("#leaks article b").all_inner_texts() == ["0.png", "39.png"]
    assert "captions edited: 2" in page.locator("#changes").inner_text()
    assert "leak: 1" in page.locator("#findings").inner_text()

    cards = page.locator("#gallery article")
    assert cards.count() == 24
    page.get_by_role("button", name="Show more").click()
    assert cards.count() == 40
    page.get_by_label("Split").select_option("test")
    assert cards.count() == 10
    page.get_by_label("Split").select_option("")
    page.get_by_role("searchbox").fill("=sum(A1)")
    assert cards.count() == 1 and all(caption in cards.inner_text() for caption in MARKUP)
    assert cards.locator("img").evaluate("picture => picture.decode().then(() => picture.naturalWidth)") == 32
    assert page.title() == "data v2" and problems == []
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_the_report_stays_small_whatever_the_data(tmp_path):
    """Noise is the worst case for JPEG, and every one of these pictures leaks."""
    noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    (photos := tmp_path / "photos").mkdir()
    Image.fromarray(noise).save(photos / "first.bmp")
    content = []
    for number in range(1200):
        (photos / f"{number}.bmp").hardlink_to(photos / "first.bmp")
        captions = [f"<{number}> {which} " + "<b> word " * 40 for which in range(5)]
        content.append({"file_path": f"{number}.bmp", "captions": captions, "split": ["train", "test"][number % 2]})
    folder = build(
        tmp_path / "data", captions=[write_json(tmp_path / "c.json", content)], images=[photos], image_size=128
    )
    write_report(folder / "v1", tmp_path / "report.html")
    assert 5e6 < (tmp_path / "report.html").stat().st_size < 10e6
