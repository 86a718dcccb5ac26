import re

import pytest
from playwright.sync_api import expect

from support.console import DESKTOP, GREEN, MARKUP, PHONE, RED, overflows, photo, upload
from support.detect import install_detect
from support.server import Server

# The bounds of the red pixels on the canvas.
RED_PIXELS = """canvas => {
    const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const red = [...Array(data.length / 4).keys()].filter(i => data[4 * i] - data[4 * i + 1] > 150);
    const xs = red.map(i => i % width), ys = red.map(i => Math.floor(i / width));
    return [Math.min(...xs), Math.min(...ys), Math.max(...xs) + 1, Math.max(...ys) + 1];
}"""
# Where a shape lies on the screen, in the canvas's pixels.
ON_CANVAS = """shape => {
    const canvas = document.querySelector("canvas"), frame = canvas.getBoundingClientRect();
    const {x, y, width, height} = shape.getBBox();
    return [[x, y], [x + width, y + height]].flatMap(corner => {
        const point = new DOMPoint(...corner).matrixTransform(shape.getScreenCTM());
        return [(point.x - frame.x) * canvas.width / frame.width,
                (point.y - frame.y) * canvas.height / frame.height];
    });
}"""


def drawn(page, shape):
    """The bounds of each such shape, best first."""
    return [each.evaluate(ON_CANVAS) for each in page.locator(f"#overlay {shape}").all()][::-1]


def near(*boxes):
    return [pytest.approx(box, abs=2) for box in boxes]


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_threshold_changes_the_boxes(visit, viewport):
    page = visit("run/boxes", viewport=viewport)
    upload(page, photo())
    expect(page.locator(".box")).to_have_count(2)
    assert drawn(page, ".box") == near(RED, GREEN)
    assert not overflows(page)

    page.get_by_role("slider", name="threshold").fill("0.7")
    expect(page.locator(".box")).to_have_count(1)
    assert drawn(page, ".box") == near(RED)
    expect(page.locator("#timings")).to_contain_text(re.compile(r"find[\d.]+ [µm]?s"))

    page.get_by_role("button", name="Reset").click()
    expect(page.locator(".box")).to_have_count(2)


def test_a_real_detector(visit, workloads, tmp_path):
    install_detect(tmp_path, workloads)
    with Server("--http-port", 0, "--pipelines", tmp_path) as server:
        page = visit(url=server.http_url)
        upload(page, workloads / "coffee.jpg")
        expect(page.locator(".tag", has_text="cup").first).to_be_visible()
        page.get_by_role("slider", name="post_threshold").fill("1")
        expect(page.get_by_text("Nothing was found")).to_be_visible()
        expect(page.locator(".box")).to_have_count(0)
        page.close()  # A page that outlives its server logs a refused connection.


def test_boxes_fit_a_photo_that_exif_turns(visit):
    page = visit("run/boxes")
    cases = [("JPEG", 6), ("JPEG", 5), ("PNG", 8), ("AVIF", 6), *(("WEBP", n) for n in range(1, 9))]
    for kind, orientation in cases:
        with page.expect_response("**/v1/run/boxes"):
            upload(page, photo(kind, orientation))
        expect(page.locator(".box")).to_have_count(2)
        red = page.locator("canvas").evaluate(RED_PIXELS)
        assert drawn(page, ".box")[:1] == near(red), (kind, orientation)
        assert (orientation == 1) == ([red] == near(RED))


def test_masks_poses_rotated_boxes_and_text(visit):
    page = visit("run/shapes")
    upload(page, photo())
    expect(page.locator(".mask")).to_have_count(2)
    for shape in (".mask", ".points", ".limbs"):
        assert drawn(page, shape) == near(RED, GREEN)
    expect(page.locator(".box").last).to_have_attribute("points", "70,40 120,70 70,100 20,70")

    # The next target gets the same photo.
    page.get_by_role("link", name="lines", exact=True).click()
    expect(page.locator("#overlay text")).to_have_text(["green", MARKUP])


@pytest.mark.parametrize("gesture", ["drop", "paste"])
def test_dropping_and_pasting(visit, gesture):
    page = visit("run/boxes")
    expect(page.get_by_text("Drop or paste a photo")).to_be_visible()
    page.evaluate(
        """([gesture, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "photo.png"));
            const Kind = gesture === "drop" ? DragEvent : ClipboardEvent;
            document.dispatchEvent(new Kind(gesture, {dataTransfer: data, clipboardData: data}));
        }""",
        [gesture, list(photo()["buffer"])],
    )
    expect(page.locator(".box")).to_have_count(2)


def test_a_file_that_is_no_photo_clears_the_boxes(visit):
    page = visit("run/boxes", refusals=[400])
    upload(page, photo())
    expect(page.locator(".box")).to_have_count(2)
    upload(page, photo() | {"buffer": b"words"})
    expect(page.get_by_role("alert")).to_contain_text("Image")
    expect(page.locator(".box")).to_have_count(0)


def test_lines_of_text_keep_their_reading_order(visit):
    def reverse(route):
        reply = route.fetch().json()
        reply["outputs"]["Out"]["data"].reverse()
        route.fulfill(json=reply)

    page = visit("run/lines")
    page.route("**/v1/run/*", reverse)
    upload(page, photo())
    expect(page.locator(".label")).to_have_text(["green", MARKUP])


def test_changes_during_a_call_lead_to_one_more(visit):
    page, held = visit("run/boxes"), []
    page.route("**/v1/run/*", lambda route: held.append(route))
    with page.expect_request("**/v1/run/boxes"):
        upload(page, photo())
    for threshold in ("0.1", "0.95", "0.7"):
        page.get_by_role("slider", name="threshold").fill(threshold)
    assert len(held) == 1
    with page.expect_request("**/v1/run/*") as second:
        held[0].continue_()
    assert second.value.url.endswith("?threshold=0.7")

    # That call is still held, and another target must not get its reply.
    with page.expect_event("requestfailed"):
        page.get_by_role("link", name="rank", exact=True).click()


def test_the_camera_keeps_track_ids(visit):
    page = visit("run/tracks")
    with page.expect_request("**/v1/run/tracks") as first:
        page.get_by_role("button", name="Use the camera").click()
    # Chromium's fake camera films a green field. The frame's number rises only within a session.
    expect(page.locator(".tensor td").last).to_have_text(re.compile(r"^([3-9]|\d\d+)$"))
    expect(page.locator(".tag", has_text="green")).to_contain_text("#1 green")
    expect(page.locator("#code")).to_contain_text(first.value.headers["lodserve-session"])
    page.get_by_role("button", name="Stop the camera").click()
    expect(page.locator("#progress")).to_be_empty()


def test_the_camera_says_why_it_needs_tls(visit, server):
    page = visit("run/boxes", url=server.http_url.replace("127.0.0.1", "box.lan"))
    page.get_by_role("button", name="Use the camera").click()
    expect(page.get_by_role("alert")).to_contain_text("only under TLS or on localhost")
