"""Reading a page: its embedded parts, and what a browser has drawn."""

import gzip
import json
import re
from base64 import b64decode

_UNITS = {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600}

# The share of a canvas's pixels that have exactly the colour of a CSS variable.
_SHARE_OF_COLOUR = """(canvas, name) => {
    const wanted = parseInt(getComputedStyle(canvas).getPropertyValue(`--${name}`).slice(1), 16);
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let found = 0;
    for (let at = 0; at < data.length; at += 4)
        found += (data[at] << 16 | data[at + 1] << 8 | data[at + 2]) === wanted;
    return found / (data.length / 4);
}"""


def parts(html):
    found = re.findall(r'<script type="application/gzip" id="(.*?)">(.*?)</script>', html)
    return {name: gzip.decompress(b64decode(content)) for name, content in found}


def page_of(html):
    return json.loads(parts(html)["page"])


def painted(place, card, colour):
    return place.locator(f"#{card} .plot canvas").first.evaluate(_SHARE_OF_COLOUR, colour)


def our_frame(tab):
    return tab.frame_locator('iframe[src*="name=loopprof"]')


def seconds(text):
    """Reads a time as the page writes it."""
    number, unit = text.split()
    return float(number.replace(",", "")) * _UNITS[unit]


def note(place, card):
    return place.locator(f"#{card} > header .note")


def frame(place, name):
    return place.locator(f'#flame g[name^="{name}  "]').first


def choose_stream(place, name):
    place.get_by_role("group", name="Stream").get_by_role("button", name=name).click()


def column(place, index=1, rows=""):
    return place.locator(f"#tables tbody tr{rows} td:nth-child({index})").all_inner_texts()


def press(place, card, name):
    place.locator(f"#{card}").get_by_role("button", name=name).first.click()


def point(tab, place, card, x, y=0.5):
    """Moves the mouse to a point of a card's chart, given in shares of its width and height."""
    chart = place.locator(f"#{card} .plot .u-over").first
    chart.scroll_into_view_if_needed()
    chart.hover()  # waits until nothing moves
    box = chart.bounding_box()
    tab.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=2)


def drag(tab, place, card, start, end):
    point(tab, place, card, start)
    box = place.locator(f"#{card} .plot .u-over").first.bounding_box()
    tab.mouse.down()
    tab.mouse.move(box["x"] + end * box["width"], box["y"] + box["height"] / 2, steps=3)
    tab.mouse.up()
