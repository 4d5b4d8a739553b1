// The image with its boxes: zooming, and drawing.

import { $, color, drawCaption, drawDot, isUpToDate, prepareCanvas, strokeBox, strokeLines } from "./dom.js";
import { formatKeypointName } from "./keypoints.js";
import { formatTrackTitle, getCurrentClicks, getSelectedBox, scheduleRender, state } from "./state.js";

const MAX_SCALE = 60;
const SHARP_FROM_SCALE = 12; // below this, smoothing shows a small aircraft's shape better than its pixels do
const PRELABEL = "#d49bff";
const canvas = $("stage");

/** The image's pixel (x, y) is at (left + scale x, top + scale y) on the canvas. */
export const view = { scale: 1, left: 0, top: 0, isFitted: true };
let last = {};

export const toScreen = ([x, y]) => [view.left + view.scale * x, view.top + view.scale * y];
export const toImage = ([x, y]) => [(x - view.left) / view.scale, (y - view.top) / view.scale];
const getCenter = ([x1, y1, x2, y2]) => [(x1 + x2) / 2, (y1 + y2) / 2];

function centerView([x, y], scale) {
  Object.assign(view, { scale, left: canvas.clientWidth / 2 - scale * x, top: canvas.clientHeight / 2 - scale * y });
}

export function pan(dx, dy) {
  Object.assign(view, { left: view.left + dx, top: view.top + dy, isFitted: false });
  scheduleRender();
}

export function zoomAt(at, factor) {
  const pixel = toImage(at);
  view.scale = Math.max(0.05, Math.min(MAX_SCALE, view.scale * factor));
  pan(...toScreen(pixel).map((now, i) => at[i] - now));
}

export function zoomToImage() {
  view.isFitted = true;
  scheduleRender();
}

export function zoomToAircraft() {
  const bounds = (getSelectedBox() ?? state.drawing?.boxes[0])?.bounds;
  if (!bounds) return;
  const [x1, y1, x2, y2] = bounds;
  centerView(getCenter(bounds), Math.min(MAX_SCALE, 0.7 * Math.min(canvas.clientWidth / (x2 - x1), canvas.clientHeight / (y2 - y1))));
  pan(0, 0);
}

/** Keep the selected aircraft in view when the frame changes under a zoomed view. */
function followSelection() {
  const now = { frame: state.drawing?.frame, key: getSelectedBox()?.key, bounds: getSelectedBox()?.bounds };
  if (!view.isFitted && now.bounds && (now.frame !== last.frame || now.key !== last.key)) {
    const [x, y] = toScreen(getCenter(now.bounds));
    const far = Math.max(Math.abs(x / canvas.clientWidth - 0.5), Math.abs(y / canvas.clientHeight - 0.5));
    if (far > (now.key === last.key ? 0.2 : 0.5)) centerView(getCenter(now.bounds), view.scale);
  }
  last = now;
}

function drawBox(context, box) {
  const selected = box === getSelectedBox();
  context.globalAlpha = box.kind === "ghost" ? 0.55 : selected || box.kind === "prelabel" ? 1 : 0.7;
  if (box.model) {
    strokeLines(context, box.model, toScreen, "#000", { width: 2.2, alpha: 0.25 });
    strokeLines(context, box.model, toScreen, "#fff", { width: 0.9, alpha: 0.85 });
  }
  const style = box.kind === "prelabel" ? PRELABEL : undefined;
  strokeBox(context, box.edges, toScreen, { style, width: selected ? 1.8 : 1.2, dash: box.kind === "label" ? [] : [4, 5] });
  for (const [name, pixel] of Object.entries(box.keypoints ?? {})) {
    const armed = state.mode === "keypoints" && name === state.armed;
    drawDot(context, toScreen(pixel), armed ? 3.5 : 2, armed ? color.accent : "#fff");
  }
  if (box.bounds) {
    // A pre-label's caption goes below its box, so that it does not overprint the label of the same aircraft.
    const [[x, top], [, bottom]] = [box.bounds, box.bounds.slice(2)].map(toScreen);
    const text = box.kind === "prelabel" ? `${box.category} ${box.score.toFixed(2)}` : formatTrackTitle(box);
    drawCaption(context, text, [x, box.kind === "prelabel" ? bottom + 10 : top - 10], style ?? color.text);
  }
  context.globalAlpha = 1;
}

function drawClicks(context) {
  for (const [name, pixel] of getCurrentClicks().pixels) {
    const [x, y] = toScreen(pixel);
    const fitted = getSelectedBox()?.kind === "label" && getSelectedBox().keypoints[name];
    if (fitted) strokeLines(context, [[...pixel, ...fitted]], toScreen, color.accent);
    drawDot(context, [x, y], 5, color.accent, { hollow: true });
    if (state.mode === "keypoints") drawCaption(context, formatKeypointName(name), [x + 9, y - 9], color.accent);
  }
  const mark = state.marks.get(state.frame);
  if (mark) drawDot(context, toScreen(mark), 7, color.y, { hollow: true });
}

export function drawStage() {
  const { image, drawing } = state;
  const size = image ? [image.width, image.height] : drawing?.camera?.size;
  if (size && view.isFitted) centerView(getCenter([0, 0, ...size]), Math.min(canvas.clientWidth / size[0], canvas.clientHeight / size[1]));
  followSelection();
  canvas.dataset.view = JSON.stringify(view);
  const clicked = JSON.stringify([[...getCurrentClicks().pixels], state.marks.get(state.frame)]);
  const { key, frame, mode, armed, overlay } = state;
  if (isUpToDate(canvas, image, drawing, canvas.dataset.view, clicked, key, frame, mode, armed, overlay)) return;
  const { context } = prepareCanvas(canvas);
  if (!size) return;
  canvas.style.cursor = state.mode ? "crosshair" : "default";
  const area = [view.left, view.top, ...size.map((length) => length * view.scale)];
  context.imageSmoothingEnabled = view.scale < SHARP_FROM_SCALE;
  context.fillStyle = color.raised;
  if (image) context.drawImage(image, ...area);
  else context.fillRect(...area);
  if (!state.overlay) return;
  for (const box of drawing.boxes) drawBox(context, box);
  if (drawing.frame === state.frame) drawClicks(context);
}
