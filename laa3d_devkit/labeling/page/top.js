// The scene from above, in meters, with the camera at the origin and looking up the canvas.

import { $, color, drawCaption, drawDot, isUpToDate, onDrag, prepareCanvas, strokeBox, strokeLines } from "./dom.js";
import { accumulateAdjustment, commitAdjustment } from "./editing.js";
import { getCurrentClicks, getSelectedBox, scheduleRender, state } from "./state.js";

const canvas = $("top");
let zoom = 1;
let center = [0, 0];
let pxPerM = 1;
let isDragging = false; // the view is frozen during a drag

function fitView(width, height) {
  const box = getSelectedBox();
  const farthest = Math.max(10, ...state.drawing.boxes.map(({ top }) => Math.hypot(...top.center)));
  center = box ? box.top.center : [0, farthest / 2];
  pxPerM = (zoom * Math.min(width, height)) / (box ? 2.6 * Math.max(...box.size) : 1.3 * farthest);
}

function drawSelected(context, toScreen, box) {
  strokeLines(context, [[0, 0, ...box.top.center]], toScreen, color.faint, { dash: [2, 4] });
  const steps = box.trail.slice(1).map(([x, y], i) => [...box.trail[i].slice(0, 2), x, y]);
  strokeLines(context, steps, toScreen, color.accent, { alpha: 0.45 });
  for (const point of box.trail.filter(([, , keyframe]) => keyframe)) drawDot(context, toScreen(point), 2, color.accent);
  strokeLines(context, box.model_top ?? [], toScreen, color.text, { width: 0.7, alpha: 0.8 });
  const { fit } = getCurrentClicks();
  if (!fit) return;
  const ends = [-1, 1].flatMap((direction) => box.top.center.map((x) => x * (1 + (direction * fit.range_std_m) / fit.range_m)));
  strokeLines(context, [ends], toScreen, color.accent, { width: 5, alpha: 0.7 });
}

export function drawTop() {
  if (isUpToDate(canvas, state.drawing, state.key, getCurrentClicks().fit, zoom, isDragging)) return;
  const { context, width, height } = prepareCanvas(canvas);
  if (!state.drawing?.camera) return;
  if (!isDragging) fitView(width, height);
  const toScreen = ([x, y]) => [width / 2 + (x - center[0]) * pxPerM, height / 2 - (y - center[1]) * pxPerM];
  const rayLengthM = 2 * Math.hypot(...center) + width / pxPerM;
  strokeLines(context, state.drawing.camera.sides.map(([x, y]) => [0, 0, x * rayLengthM, y * rayLengthM]), toScreen, color.line);
  drawDot(context, toScreen([0, 0]), 3, color.faint);
  for (const box of state.drawing.boxes) {
    const selected = box === getSelectedBox();
    if (selected) drawSelected(context, toScreen, box);
    strokeBox(context, box.top.edges, toScreen, { style: selected ? undefined : color.faint, dash: box.kind === "label" ? [] : [3, 4] });
  }
  const power = 10 ** Math.floor(Math.log10(width / 3 / pxPerM));
  const barM = [5, 2, 1].map((item) => item * power).find((item) => item * pxPerM <= width / 3);
  strokeLines(context, [[10, height - 10, 10 + barM * pxPerM, height - 10]], (point) => point, color.faint, { width: 2 });
  drawCaption(context, `${Number(barM.toPrecision(1))} m`, [10, height - 20], color.faint);
}

onDrag(canvas, () => getSelectedBox() && {
  move(dx, dy) {
    isDragging = true;
    accumulateAdjustment({ top_m: [dx / pxPerM, -dy / pxPerM] });
  },
  end() {
    isDragging = false;
    commitAdjustment();
  },
});

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoom = Math.max(1e-3, Math.min(10, zoom * Math.exp(-event.deltaY * 0.002)));
  scheduleRender();
}, { passive: false });
