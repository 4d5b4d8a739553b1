// The sequence from left to right: which frames are labelled, and the selected aircraft's boxes and keyframes.

import { $, color, isUpToDate, onDrag, prepareCanvas } from "./dom.js";
import { goTo } from "./editing.js";
import { state } from "./state.js";

const MARGIN_PX = 6;
const canvas = $("timeline");

const getFrameWidth = () => (canvas.clientWidth - 2 * MARGIN_PX) / state.numbers.length;

export function drawTimeline() {
  if (isUpToDate(canvas, state.sequence, state.revision, state.frame, state.key, state.marks.size, state.findings)) return;
  const { context, height } = prepareCanvas(canvas);
  const frameWidthPx = getFrameWidth();
  const drawBand = (top, thickness, style, predicate, minWidth = 1) => {
    context.fillStyle = style;
    let start = null;
    [...state.numbers, null].forEach((number, frameIndex) => {
      const on = number !== null && predicate(number);
      if (on) start ??= frameIndex;
      if (on || start === null) return;
      const length = Math.max(minWidth, (frameIndex - start) * frameWidthPx);
      context.fillRect(MARGIN_PX + ((start + frameIndex) * frameWidthPx - length) / 2, top, length, thickness);
      start = null;
    });
  };
  const locations = (state.findings ?? []).flatMap((finding) => finding.places);
  const flagged = new Set(locations.filter(([name]) => name === state.sequence).map(([, number]) => number));
  const prelabelFrames = new Set(state.prelabelFrames);
  const marks = state.marks;
  drawBand(8, 26, color.back, () => true);
  drawBand(8, 26, "#2b3a4d", (number) => state.frames.get(number));
  drawBand(19, 4, "#b39428", (number) => state.frames.get(number)?.has(state.key));
  drawBand(13, 16, color.accent, (number) => state.frames.get(number)?.get(state.key), 3);
  drawBand(1, 4, color.x, (number) => flagged.has(number), 3);
  drawBand(37, 2, "#d49bff", (number) => prelabelFrames.has(number));
  drawBand(37, 6, color.y, (number) => marks.has(number), 3);
  context.fillStyle = color.text;
  context.fillRect(MARGIN_PX + (state.numbers.indexOf(state.frame) + 0.5) * frameWidthPx - 1, 0, 2, height);
}

function seek([x]) {
  const frameIndex = Math.floor((x - MARGIN_PX) / getFrameWidth());
  goTo(state.numbers[Math.max(0, Math.min(state.numbers.length - 1, frameIndex))]);
}

onDrag(canvas, (at) => {
  seek(at);
  return { move: (dx, dy, to) => seek(to) };
});
