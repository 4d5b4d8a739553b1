// Clicking keypoints: which one is next, the guide that shows where it is, and how well the clicks fit.

import { coalesce, createQueue, get } from "./api.js";
import { $, color, createElement, distance, drawCaption, drawDot, isUpToDate, onDrag, prepareCanvas, renderChildren, strokeLines } from "./dom.js";
import { addUndoStep, applyAction, selectTrack } from "./editing.js";
import { addUnplacedTrack, getCurrentClicks, scheduleRender, state } from "./state.js";

const MIN_CLICKS = 4;
const angles = { yaw_deg: 230, tilt_deg: 25 };
let requestedGuideType;
let activeClicks; // the clicks that `state.armed` was chosen for
let previousKeypoints = []; // the keypoints that could be seen in the last keyframe: they are asked for first in the next

const getSelectedType = () => (state.key === null ? $("new-type").value : state.tracks.get(state.key)?.aircraft_type);
const getKeypointNames = () => Object.keys(state.guide?.keypoints ?? {});
export const formatKeypointName = (name) => name.replaceAll("_", " ");

const loadGuide = coalesce(async () => {
  state.guide = await get("guide", { type: getSelectedType(), ...angles });
  if (!getKeypointNames().includes(state.armed)) activeClicks = null;
}, createQueue());

/** Activate the next keypoint that has no click in this frame. */
export function activateNextKeypoint(after = state.armed) {
  const order = [...new Set([...previousKeypoints.filter((name) => getKeypointNames().includes(name)), ...getKeypointNames()])];
  const start = order.indexOf(after) + 1;
  state.armed = [...order.slice(start), ...order.slice(0, start)].find((name) => !getCurrentClicks().pixels.has(name)) ?? null;
  scheduleRender();
}

function activateKeypoint(name) {
  if (state.key === null) createTrack();
  Object.assign(state, { mode: "keypoints", armed: name });
  activeClicks = getCurrentClicks();
  scheduleRender();
}

export function toggleClicking() {
  if (state.key === null) return createTrack();
  state.mode = state.mode === "keypoints" ? null : "keypoints";
  activateNextKeypoint(null);
}

export function createTrack() {
  selectTrack(addUnplacedTrack($("new-type").value));
  [state.mode, previousKeypoints] = ["keypoints", []];
}

/** Place the model by the clicks, if there are enough. `step` is the undo step of a change to the clicks. */
function placeModel(step) {
  const clicks = getCurrentClicks();
  scheduleRender();
  if (clicks.pixels.size < MIN_CLICKS) return void (clicks.fit = null);
  const { aircraft_type } = state.tracks.get(state.key);
  applyAction("Place", { clicks: Object.fromEntries(clicks.pixels), aircraft_type, flip: clicks.flip }, { preview: true, step });
}

export const solvePose = () => placeModel(undefined);

/** Place the model after the clicks have changed from `previousPixels`, as one step of undo. */
export const commitClicks = (previousPixels) => placeModel(addUndoStep(previousPixels));

export function placeClick(pixel) {
  const previousPixels = new Map(getCurrentClicks().pixels);
  getCurrentClicks().pixels.set(state.armed, pixel);
  getCurrentClicks().flip = false;
  commitClicks(previousPixels);
  activateNextKeypoint();
}

export function flipPose() {
  getCurrentClicks().flip = !getCurrentClicks().flip;
  solvePose();
}

function toGuidePixel([x, y]) {
  const { clientWidth: width, clientHeight: height } = $("guide");
  return [width / 2 + x * 0.46 * width, height / 2 + y * 0.46 * width];
}

/** Draw the mesh on a separate canvas, so that a click does not repaint its faces. */
function drawModel() {
  if (isUpToDate($("guide-model"), state.guide)) return;
  const { context } = prepareCanvas($("guide-model"));
  for (const [x1, y1, x2, y2, x3, y3, light] of state.guide.faces) {
    context.beginPath();
    for (const corner of [[x1, y1], [x2, y2], [x3, y3]]) context.lineTo(...toGuidePixel(corner));
    context.fillStyle = `hsl(215 14% ${48 + 28 * light}%)`;
    context.fill();
  }
  strokeLines(context, state.guide.lines, toGuidePixel, color.faint, { alpha: 0.6 });
}

function drawGuide(pixels) {
  if (!state.guide) return;
  drawModel();
  if (isUpToDate($("guide"), state.guide, state.mode, state.armed, [...pixels.keys()].join())) return;
  const { context, width } = prepareCanvas($("guide"));
  for (const [name, point] of Object.entries(state.guide.keypoints)) {
    drawDot(context, toGuidePixel(point), 2.5, pixels.has(name) ? color.accent : color.text);
  }
  const armed = state.mode === "keypoints" && state.guide.keypoints[state.armed];
  if (!armed) return;
  const [x, y] = toGuidePixel(armed);
  drawDot(context, [x, y], 7, color.accent, { hollow: true });
  context.textAlign = x > width / 2 ? "right" : "left";
  drawCaption(context, formatKeypointName(state.armed), [x, y - 16], color.accent);
}

function drawFit({ pixels, fit }) {
  $("fit").hidden = !fit;
  $("flip").disabled = $("refit").disabled = pixels.size < MIN_CLICKS;
  if (!fit) return;
  const percent = (100 * fit.range_std_m) / fit.range_m;
  const digits = fit.range_std_m < 0.3 ? 2 : 1;
  $("fit-range").textContent = `Range ${fit.range_m.toFixed(digits)} ± ${fit.range_std_m.toFixed(digits)} m`;
  $("fit-meter").value = percent;
  $("fit-note").textContent = [
    `${pixels.size} clicks fix the range to ${percent.toFixed(1)}%, if the size is right.`,
    `They lie ${fit.rms_px.toFixed(1)} px from the model's keypoints.`,
    fit.ambiguous ? "Another pose fits about as well: F shows it." : "",
  ].join(" ");
}

export function drawKeypoints() {
  if (requestedGuideType !== getSelectedType()) loadGuide();
  requestedGuideType = getSelectedType();
  const clicks = getCurrentClicks();
  if (activeClicks !== clicks) {
    if (activeClicks?.pixels.size >= MIN_CLICKS) previousKeypoints = [...activeClicks.pixels.keys()];
    activeClicks = clicks;
    activateNextKeypoint(null);
  }
  const armed = state.mode === "keypoints" ? state.armed : null;
  $("clicking").ariaPressed = String(state.mode === "keypoints");
  renderChildren($("keypoints"), [getKeypointNames(), armed, [...clicks.pixels.keys()]], () =>
    getKeypointNames().map((name) => {
      const properties = { className: clicks.pixels.has(name) ? "done" : "", ariaPressed: String(name === armed) };
      return createElement("button", { ...properties, onclick: () => activateKeypoint(name) }, formatKeypointName(name));
    }),
  );
  drawGuide(clicks.pixels);
  drawFit(clicks);
}

onDrag($("guide"), () => ({
  move(dx, dy) {
    angles.yaw_deg -= dx;
    angles.tilt_deg = Math.max(-55, Math.min(55, angles.tilt_deg + dy));
    loadGuide();
  },
  click(at) {
    const getDistance = (name) => distance(at, toGuidePixel(state.guide.keypoints[name]));
    const [nearest] = getKeypointNames().sort((a, b) => getDistance(a) - getDistance(b));
    if (nearest && getDistance(nearest) < 12) activateKeypoint(nearest);
  },
}));
