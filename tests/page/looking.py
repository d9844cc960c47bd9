"""Measures what a reader sees."""

import pytest

everywhere = pytest.mark.parametrize(
    "stage", ["laptop light", "laptop dark", "phone light", "phone dark"], indirect=True
)
at_both_sizes = pytest.mark.parametrize("stage", ["laptop dark", "phone light"], indirect=True)

# WCAG's ratio for every visible text, against the first ground behind it. A canvas resolves any colour to sRGB.
FAINT_TEXTS = """least => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (fillStyle, globalAlpha) => Object.assign(canvas, { fillStyle, globalAlpha }).fillRect(0, 0, 1, 1);
  const luminance = () => [0.2126, 0.7152, 0.0722].reduce((sum, weight, place) => {
    const value = canvas.getImageData(0, 0, 1, 1).data[place] / 255;
    return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim()) && node.checkVisibility();
  return [...document.body.querySelectorAll(":not(title)")].filter(hasText).flatMap((node) => {
    const styles = [];
    for (let each = node; each; each = each.parentElement) styles.push(getComputedStyle(each));
    paint(styles.map((style) => style.backgroundColor).find((colour) => colour !== "rgba(0, 0, 0, 0)"), 1);
    const ground = luminance();
    paint(node instanceof SVGElement ? styles[0].fill : styles[0].color, styles.reduce((all, s) => all * s.opacity, 1));
    const ink = luminance();
    const ratio = Math.max(ground, ink) / Math.min(ground, ink);
    return ratio < least ? [[node.textContent, ratio]] : [];
  });
}"""


# The page asks for news more often, and all that it ever shows is kept, so that a short state is not missed.
KEEP_SIGHTS = """(() => {
  const later = window.setTimeout;
  window.setTimeout = (poll, delay) => later(poll, Math.min(delay, %d));
  window.sights = new Set();
  const look = () => sights.add(document.querySelector("main")?.textContent ?? "");
  new MutationObserver(look).observe(document, { subtree: true, childList: true, characterData: true });
})()"""


def keep_sights(page, every_ms):
    """Call it before the page is opened."""
    page.add_init_script(KEEP_SIGHTS % every_ms)


def was_seen(page, *parts):
    """Whether the page has shown all of these at one time."""
    return any(all(part in sight for part in parts) for sight in page.evaluate("[...sights]"))


def faint_texts(page, least=4.5):
    return page.evaluate(FAINT_TEXTS, least)


def is_on_screen(page, locator):
    box = locator.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


def fits_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def texts(page, selector):
    """Of those that are visible."""
    read = "all => [...document.querySelectorAll(all)].filter(one => one.checkVisibility()).map(one => one.innerText)"
    return [" ".join(text.split()) for text in page.evaluate(read, selector)]


def styles(page, selector, name):
    read = "([all, name]) => [...document.querySelectorAll(all)].map(one => getComputedStyle(one)[name])"
    return page.evaluate(read, [selector, name])
