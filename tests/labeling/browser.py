"""The labelling page in Chromium, worked with mouse and keyboard alone."""

import shutil

# Playwright's own waiting polls, which costs more than the page does.
SETTLED = """new Promise((done, fail) => {
  const look = () => document.body.ariaBusy === "false" && done();
  new MutationObserver(look).observe(document.body, { attributes: true });
  setTimeout(() => fail(new Error("The page stays busy.")), 60_000);
  look();
})"""


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Tab:
    def __init__(self, browser, address, **options):
        self.page = browser.new_page(viewport={"width": 1366, "height": 768}, **options)
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on(
            "request", lambda sent: sent.url.startswith(address.partition("#")[0]) or self.errors.append(sent.url)
        )
        self.page.on("response", lambda answer: answer.status < 500 or self.errors.append(answer.url))
        self.page.goto(address)
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.evaluate(SETTLED)
        assert not self.errors

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.wait_until_idle()

    def click(self, selector):
        self.page.click(selector)
        self.wait_until_idle()

    def type(self, selector, value):
        self.page.fill(selector, str(value))
        self.press("Enter")

    def text(self, selector):
        return self.page.text_content(selector)

    def to_screen(self, pixel):
        """Where the image's pixel is in the window."""
        view, area = self.page.evaluate("[JSON.parse(stage.dataset.view), stage.getBoundingClientRect().toJSON()]")
        return area["x"] + view["left"] + view["scale"] * pixel[0], area["y"] + view["top"] + view["scale"] * pixel[1]

    def click_pixel(self, pixel):
        self.page.mouse.click(*self.to_screen(pixel))
        self.wait_until_idle()

    def drag(self, start, by, holding=None):
        if holding:
            self.page.keyboard.down(holding)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(start[0] + by[0], start[1] + by[1], steps=3)
        self.page.mouse.up()
        if holding:
            self.page.keyboard.up(holding)
        self.wait_until_idle()

    def click_keypoints(self, pixels):
        """Click each keypoint that the page asks for, and skip those that are not among `pixels`."""
        left = {name.replace("_", " "): pixel for name, pixel in pixels.items()}
        while left:
            requested = self.text("#keypoints [aria-pressed=true]")
            self.click_pixel(left.pop(requested)) if requested in left else self.press("Space")
