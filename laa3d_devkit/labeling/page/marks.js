// The aircraft's centre in a few frames: the clicks that `laa3d import flight-log` needs. They are not labels.

import { createElement } from "./dom.js";
import { saveAction } from "./editing.js";
import { scheduleRender, state } from "./state.js";

export function toggleMarking() {
  state.mode = state.mode === "marks" ? null : "marks";
  scheduleRender();
}

export const setMark = (pixel) => saveAction({ type: "MarkCenter", frame: state.frame, pixel });

export function downloadMarks() {
  const rows = [...state.marks].sort(([a], [b]) => a - b).map(([frame, [x, y]]) => `${frame},${x.toFixed(2)},${y.toFixed(2)}\n`);
  const href = URL.createObjectURL(new Blob(["frame,x,y\n", ...rows], { type: "text/csv" }));
  createElement("a", { href, download: `${state.sequence}-clicks.csv` }).click();
}
