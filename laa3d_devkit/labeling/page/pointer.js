// The mouse in the image.

import { $, distance, getPointerPosition, onDrag } from "./dom.js";
import { accumulateAdjustment, commitAdjustment, selectTrack } from "./editing.js";
import { commitClicks, placeClick } from "./keypoints.js";
import { setMark } from "./marks.js";
import { pan, toImage, toScreen, view, zoomAt } from "./stage.js";
import { getCurrentClicks, getSelectedBox, scheduleRender, state } from "./state.js";

const HIT_RADIUS_PX = 8;
const ROTATION_DEG_PER_PX = 0.3;
const canvas = $("stage");

const findClickAt = (at) => [...getCurrentClicks().pixels].findLast(([, pixel]) => distance(toScreen(pixel), at) < HIT_RADIUS_PX)?.[0];

function containsPoint(box, [x, y]) {
  if (!box?.bounds) return false;
  const [[x1, y1], [x2, y2]] = [box.bounds, box.bounds.slice(2)].map(toScreen);
  return x > x1 - HIT_RADIUS_PX && x < x2 + HIT_RADIUS_PX && y > y1 - HIT_RADIUS_PX && y < y2 + HIT_RADIUS_PX;
}

function click(at) {
  if (state.drawing?.frame !== state.frame) return; // the image on the screen is still the last frame's
  if (state.mode === "marks") return setMark(toImage(at));
  if (state.mode === "keypoints" && state.armed) return placeClick(toImage(at));
  const hit = state.drawing.boxes.filter((box) => box.key && containsPoint(box, at));
  const [smallest] = hit.sort((a, b) => a.bounds[2] - a.bounds[0] - (b.bounds[2] - b.bounds[0]));
  selectTrack(smallest?.key ?? null);
}

function startDrag(at, event) {
  const box = getSelectedBox();
  const grabbed = findClickAt(at);
  const adjust = (change) => ({ move: (dx, dy) => accumulateAdjustment(change(dx, dy)), end: commitAdjustment });
  if (event.button === 1) return { move: pan };
  if (box && event.shiftKey) return adjust((dx, dy) => ({ view_deg: [dx * ROTATION_DEG_PER_PX, dy * ROTATION_DEG_PER_PX, 0] }));
  if (box && event.altKey) return adjust((dx, dy) => ({ range_factor: 1.001 ** -dy, view_deg: [0, 0, dx * ROTATION_DEG_PER_PX] }));
  if (grabbed) {
    const previousPixels = new Map(getCurrentClicks().pixels);
    const move = (dx, dy, to) => {
      getCurrentClicks().pixels.set(grabbed, toImage(to));
      scheduleRender();
    };
    return { move, end: () => commitClicks(previousPixels) };
  }
  if (!state.mode && containsPoint(box, at)) return adjust((dx, dy) => ({ shift_px: [dx / view.scale, dy / view.scale] }));
  return { move: pan };
}

onDrag(canvas, (at, event) => ({ ...startDrag(at, event), click }));

canvas.addEventListener("contextmenu", (event) => {
  event.preventDefault();
  const previousPixels = new Map(getCurrentClicks().pixels);
  if (state.mode === "marks") setMark(null);
  else if (getCurrentClicks().pixels.delete(findClickAt(getPointerPosition(event)))) commitClicks(previousPixels);
});

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoomAt(getPointerPosition(event), Math.exp(-event.deltaY * (event.ctrlKey ? 0.01 : 0.002))); // a pinch comes with Ctrl
}, { passive: false });
