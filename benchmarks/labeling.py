"""Time how fast the labeling page draws and saves an edit in Chromium: python benchmarks/labeling.py [REPEATS]

Times are measured in the page, from the input event to the redraw and to the server's confirmation of the write. The
benchmark edits a copy of the scale set.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright
from support import scale_set

from laa3d_devkit import LAA3D
from laa3d_devkit.media import write_image
from laa3d_devkit.tables.editor import DatasetEditor
from laa3d_devkit.tables.writer import write_dataset

TIMING_PROBE_SCRIPT = """() => {
  const shown = () => [...document.querySelectorAll("#fields input")].map((input) => input.value).join();
  let start, before;
  for (const type of ["keydown", "pointerup"]) {
    addEventListener(type, (event) => {
      [start, before, window.drawn] = [event.timeStamp, shown(), null];
      performance.clearResourceTimings();
    }, true);
  }
  new MutationObserver(() => {
    if (window.drawn === null && shown() !== before) window.drawn = performance.now() - start;
  }).observe(document.body, { attributes: true });
  const isEdit = ({ name }) => name.includes("api/edit");
  window.saved = () => performance.getEntriesByType("resource").findLast(isEdit).responseEnd - start;
}"""
CLICK_POSITIONS = [(620, 380), (760, 330), (650, 300), (730, 420)]


def wait_until_idle(page: Page) -> None:
    page.wait_for_selector("body[aria-busy=false]")


def read_edit_times(page: Page) -> tuple[float, float]:
    wait_until_idle(page)
    drawn_ms, saved_ms = page.evaluate("[drawn, saved()]")
    if drawn_ms is None:
        raise SystemExit("An edit changed nothing in the page.")
    return drawn_ms, saved_ms


def measure_edits(page: Page, repeats: int) -> dict[str, list[tuple[float, float]]]:
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for _ in range(repeats):
        page.keyboard.press("l")
        times["a key turns a box"].append(read_edit_times(page))
    for _ in range(min(repeats, 5)):
        with page.expect_request("**/api/findings?*"):
            pass
        page.keyboard.press("l")
        times["the same while the checks run"].append(read_edit_times(page))
    page.select_option("#new-type", "tilt-rotor-12")
    page.click("#new")
    for repeat in range(repeats + 1):
        for position in CLICK_POSITIONS:
            wait_until_idle(page)
            page.mouse.click(position[0] + 3 * repeat, position[1])
        times["a click places a model" if repeat else "a type's first placing, with its mesh"].append(
            read_edit_times(page)
        )
        page.keyboard.press("Shift+ArrowRight")
    return times


def measure_dataset(browser: Browser, name: str, root: Path, images: Path, repeats: int) -> None:
    command = [sys.executable, "-m", "laa3d_devkit", "label", root, "--no-browser", "--image-root", images]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            page = browser.new_page(viewport={"width": 1366, "height": 768})
            page.goto(server.stdout.readline())
            wait_until_idle(page)
            page.evaluate(TIMING_PROBE_SCRIPT)
            for job, times in measure_edits(page, repeats).items():
                drawn, saved = (f"{np.median(ms):.0f} ms, {np.max(ms):.0f} ms" for ms in np.array(times).T)
                print(f"| {name} | {job} | {drawn} | {saved} |", flush=True)
            page.close()
        finally:
            server.kill()


def main(repeats: int) -> None:
    print(f"{time.strftime('%Y-%m-%d')}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| dataset | edit | drawn: median, max | saved: median, max |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        work_directory, sky = (
            Path(temporary_directory),
            np.random.default_rng(0).integers(120, 140, (720, 1280, 3), np.uint8),
        )
        write_image(work_directory / "sky.jpg", sky)
        (work_directory / "images/flight-00000").mkdir(parents=True)
        for frame in range(scale_set.FRAMES):
            os.link(work_directory / "sky.jpg", work_directory / f"images/flight-00000/{frame:06d}.jpg")
        write_dataset(work_directory / "300 frames", scale_set.generate_labels(sequences=1))
        write_dataset(
            work_directory / "one sequence of 18,000 frames",
            scale_set.generate_labels(sequences=1, frames=18_000, aircraft=1),
        )
        scale = shutil.copytree(scale_set.ensure_dataset(), work_directory / "600,000 frames")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for name in ("300 frames", "one sequence of 18,000 frames", scale.name):
            measure_dataset(browser, name, work_directory / name, work_directory, repeats)
        print()
        jobs = {
            "open with a journal": LAA3D,
            "compact it": lambda root: DatasetEditor(root).compact_journal(),
            "open": LAA3D,
        }
        for job, run in jobs.items():
            start = time.perf_counter()
            run(scale)
            print(f"{scale.name}, {job}: {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
