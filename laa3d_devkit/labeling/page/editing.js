// Moving through the dataset, and sending edits: each is first drawn, and then saved.

import { coalesce, enqueue, get, post, showToast } from "./api.js";
import { checkSequence, scheduleCheck } from "./findings.js";
import { loadImage, prefetch } from "./images.js";
import { addUnplacedTrack, getCurrentClicks, scheduleRender, state } from "./state.js";

const NO_CHANGE = { shift_px: [0, 0], shift_m: [0, 0, 0], top_m: [0, 0], yaw_pitch_roll_deg: [0, 0, 0], view_deg: [0, 0, 0] };
const FACTORS = { range_factor: 1, size_factor: [1, 1, 1], scale: 1 };

let gesture = null; // the adjustment that a held key or button is building up
let reloadCount = 0;

function applySummary(summary) {
  for (const [number, marks] of summary.frames) state.frames.set(number, marks && new Map(marks));
  for (const [key, track] of summary.tracks) {
    state.tracks.set(key, track);
    state.unplacedKeys.delete(key);
  }
  state.marks = new Map(summary.marks);
  state.sequences.set(state.sequence, summary.reviewed);
  Object.assign(state, { revision: summary.revision, canUndo: summary.can_undo, canRedo: summary.can_redo });
}

async function loadSequence(sequence) {
  const summary = await get("sequence", { sequence });
  const selected = sequence === state.sequence && state.tracks.get(state.key);
  const unplacedClicks = selected && state.unplacedKeys.has(state.key) && getCurrentClicks();
  Object.assign(state, { sequence, frames: new Map(), tracks: new Map(), unplacedKeys: new Set(), undoSteps: [], redoSteps: [] });
  Object.assign(state, { numbers: summary.frames.map(([number]) => number), prelabelFrames: summary.prelabels });
  applySummary(summary);
  if (unplacedClicks) {
    // Another tab may have taken the new track's id meanwhile.
    state.clicks.clear();
    state.key = addUnplacedTrack(selected.aircraft_type);
    Object.assign(getCurrentClicks(), unplacedClicks);
  } else if (!state.tracks.has(state.key)) state.key = null;
}

async function drawFrame(action) {
  const { sequence, revision, frame, key } = state;
  if (!state.frames.has(frame)) return;
  const [drawing, image] = await Promise.all([
    post("draw", { sequence, revision, frame, key, action }),
    loadImage(sequence, frame).catch((error) => error),
  ]);
  // The image and its lines change together, so that a box is never seen over another frame.
  const failed = image instanceof Error;
  Object.assign(state, { drawing, image: failed ? null : image, imageError: failed ? image.message : "" });
  scheduleRender();
  prefetch(sequence, frame);
}

async function reloadSequence() {
  gesture = null;
  reloadCount++;
  await loadSequence(state.sequence);
  await drawFrame();
  scheduleCheck();
}

export const redraw = coalesce(async () => {
  try {
    await drawFrame(gesture ?? undefined);
  } catch (error) {
    if (!error.conflict) throw error;
    showToast(`This sequence was changed elsewhere, and is shown as it is now.${gesture ? " Repeat your edit." : ""}`);
    await reloadSequence();
  }
});

export function openSequence(sequence, frame, boxIndex = null, keepFindings = false) {
  commitAdjustment();
  return enqueue(async () => {
    if (sequence !== state.sequence) {
      await loadSequence(sequence);
      Object.assign(state, { key: null, mode: null, drawing: null, image: null });
      if (!keepFindings) checkSequence();
    }
    goTo(state.frames.has(frame) ? frame : state.numbers[0]);
    const keys = [...(state.frames.get(state.frame)?.keys() ?? [])];
    state.key = keys[boxIndex] ?? state.key ?? keys[0] ?? null;
  });
}

export function goTo(frame) {
  commitAdjustment();
  state.frame = frame;
  if (state.key?.startsWith("@")) state.key = null;
  redraw();
}

export function stepFrames(frames) {
  const frameIndex = state.numbers.indexOf(state.frame) + frames;
  goTo(state.numbers[Math.max(0, Math.min(state.numbers.length - 1, frameIndex))]);
}

export function goToKeyframe(direction) {
  const candidates = state.numbers.filter((n) => (n - state.frame) * direction > 0 && state.frames.get(n)?.get(state.key));
  if (candidates.length) goTo(candidates.at(direction > 0 ? 0 : -1));
}

export function selectTrack(key) {
  commitAdjustment();
  state.key = key;
  if (key === null && state.mode === "keypoints") state.mode = null;
  redraw();
}

/**
 * Save an action of the server's. With `preview`, it is drawn before the write completes.
 * An action that depends on the labels is given as a function, which is called once the edits before it are in.
 * It may return null, to save nothing. `step` is the action's entry in the undo history; null for undo and redo.
 */
export function saveAction(actionOrFactory, { preview = false, then, step = addUndoStep() } = {}) {
  const { sequence, frame } = state;
  const clicks = getCurrentClicks();
  const initialReloadCount = reloadCount;
  state.saving++;
  return enqueue(async () => {
    try {
      if (initialReloadCount !== reloadCount) throw new Error("This sequence was changed elsewhere, so your edit is not saved. Repeat it.");
      if (sequence !== state.sequence) throw new Error(`${sequence} is no longer open, so your edit is not saved.`);
      const action = typeof actionOrFactory === "function" ? actionOrFactory() : actionOrFactory;
      if (action === null) return;
      if (preview && frame === state.frame) await drawFrame(action);
      const response = await post("edit", { sequence, revision: state.revision, frame, action });
      applySummary(response);
      clicks.fit = response.fit;
      if (step && response.changed) [step.isSaved, state.redoSteps] = [true, []];
      Object.assign(state, { saveFailed: false, key: response.key ?? state.key });
      then?.(response);
      scheduleCheck();
    } catch (error) {
      state.saveFailed = true;
      if (error.conflict) await reloadSequence();
      throw error;
    } finally {
      state.saving--;
      redraw();
    }
  });
}

/** An action on the selected aircraft in this frame. */
export function applyAction(type, fields = {}, options = {}) {
  commitAdjustment();
  if (state.key !== null) saveAction({ type, frame: state.frame, key: state.key, ...fields }, options);
}

/** Add an entry to the undo history, in order with the pending edits. `pixels` are the keypoint clicks before it. */
export function addUndoStep(pixels = null) {
  const step = { isSaved: false, pixels, clicks: getCurrentClicks(), frame: state.frame, key: state.key };
  enqueue(() => {
    state.undoSteps.push(step);
    if (pixels) state.redoSteps = [];
  });
  return step;
}

/** Undo or redo one step. The server's history has the saved edits, and this tab's also has the keypoint clicks. */
export function stepHistory(type) {
  commitAdjustment();
  let step;
  const restoreClicks = () => {
    if (step) (type === "Undo" ? state.redoSteps : state.undoSteps).push(step);
    if (!step?.pixels) return;
    [step.clicks.pixels, step.pixels] = [step.pixels, step.clicks.pixels];
    Object.assign(state, { key: step.key, armed: [...step.pixels.keys()].find((name) => !step.clicks.pixels.has(name)) ?? state.armed });
    if (!step.isSaved) goTo(step.frame);
  };
  const takeStep = () => {
    const steps = type === "Undo" ? state.undoSteps : state.redoSteps;
    do step = steps.pop();
    while (step && !step.isSaved && !step.pixels);
    if (!step || step.isSaved) return { type };
    restoreClicks();
    return null;
  };
  const then = ({ frame }) => {
    restoreClicks();
    if (![...state.frames.values()].some((boxes) => boxes?.has(state.key))) {
      if (step?.pixels) state.unplacedKeys.add(state.key);
      else if (!state.unplacedKeys.has(state.key)) state.key = [...(state.frames.get(frame)?.keys() ?? [])][0] ?? null;
    }
    if (frame !== null) goTo(frame);
  };
  saveAction(takeStep, { then, step: null });
}

/** Add `change` to the pending adjustment. It is drawn at once, and saved by `commitAdjustment` as one step of undo. */
export function accumulateAdjustment(change) {
  if (state.key === null) return;
  gesture ??= { type: "Adjust", frame: state.frame, key: state.key, ...NO_CHANGE, ...FACTORS };
  for (const [name, value] of Object.entries(change)) {
    const join = (a, b) => (name in FACTORS ? a * b : a + b);
    const old = gesture[name];
    gesture[name] = Array.isArray(old) ? old.map((item, i) => join(item, value[i])) : join(old, value);
  }
  redraw();
}

export function commitAdjustment() {
  const action = gesture;
  gesture = null;
  if (action) saveAction(action, { preview: true });
}
