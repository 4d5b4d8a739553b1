// The lists, buttons and hints around the image.

import { $, createElement, renderChildren } from "./dom.js";
import { applyAction, commitAdjustment, saveAction, selectTrack } from "./editing.js";
import { formatKeypointName } from "./keypoints.js";
import { formatTrackTitle, getCurrentClicks, getSelectedBox, state } from "./state.js";

let trackKeyCache = {};

/** The keys of the tracks that have a box. */
function getLabeledKeys() {
  const at = `${state.sequence} ${state.revision}`;
  if (trackKeyCache.at !== at) {
    trackKeyCache = { at, keys: new Set() };
    for (const boxes of state.frames.values()) for (const key of boxes?.keys() ?? []) trackKeyCache.keys.add(key);
  }
  return trackKeyCache.keys;
}

export const getPrelabels = () => state.drawing?.boxes.filter((box) => box.kind === "prelabel") ?? [];

export function acceptPrelabel({ index }, whole_track = false) {
  commitAdjustment();
  saveAction({ type: "Accept", frame: state.frame, index, key: state.key, whole_track });
}

export function updateTrack(fields) {
  if (getLabeledKeys().has(state.key)) return applyAction("Describe", fields);
  // A new aircraft is only the page's until it is placed.
  const track = { ...state.tracks.get(state.key), ...fields };
  track.category = state.types.get(track.aircraft_type) ?? track.category;
  const key = `${track.category}:${track.track_id}`;
  if (!getLabeledKeys().has(key)) {
    state.tracks.set(key, track);
    state.unplacedKeys.add(key);
  }
  state.clicks.delete(JSON.stringify([state.sequence, state.frame, key]));
  selectTrack(key);
}

export function createTypeOptions() {
  const classes = [...new Set(state.types.values())];
  const options = (category) => [...state.types].filter(([, item]) => item === category).map(([name]) => new Option(name, name));
  return classes.map((category) => createElement("optgroup", { label: category }, ...options(category)));
}

function drawTracks(frameBoxes) {
  const content = [...state.tracks]
    .filter(([key]) => key === state.key || (key.startsWith("@") ? frameBoxes?.has(key) : getLabeledKeys().has(key)))
    .map(([key, track]) => {
      const box = state.drawing?.boxes.find((item) => item.key === key);
      return [key, `${!frameBoxes?.has(key) ? "○" : frameBoxes.get(key) ? "◆" : "◇"} ${formatTrackTitle(box ?? track)}`];
    });
  renderChildren($("tracks"), [content, state.key], () =>
    content.map(([key, text]) => createElement("button", { ariaPressed: String(key === state.key), onclick: () => selectTrack(key) }, text)),
  );
  const track = getSelectedBox() ?? state.tracks.get(state.key);
  $("box").disabled = !track;
  if (document.activeElement !== $("track-id")) $("track-id").value = track?.track_id ?? "";
  if (document.activeElement !== $("track-type")) $("track-type").value = track?.aircraft_type ?? "";
}

function drawPrelabels() {
  $("offers").hidden = !state.prelabelFrames.length;
  renderChildren($("prelabels"), getPrelabels().map(({ index }) => index), () =>
    getPrelabels().map((box) => {
      const button = (text, includeTrack) => createElement("button", { onclick: () => acceptPrelabel(box, includeTrack) }, text);
      const buttons = [button("Accept", false), ...(box.track_id === null ? [] : [button("Track", true)])];
      return createElement("div", { className: "row" }, createElement("span", {}, `${box.category} ${box.score.toFixed(2)}`), ...buttons);
    }),
  );
}

function getHint() {
  const count = getCurrentClicks().pixels.size;
  if (!state.drawing) return state.sequences.size ? "" : "This dataset has no sequences.";
  if (state.imageError) return state.imageError;
  if (!state.drawing.camera) return "This frame has no camera, so nothing can be placed. Ingest its video with a field of view or a calibration.";
  if (state.mode === "marks") return "Click the aircraft's centre in about 20 frames, far apart.";
  if (state.mode === "keypoints" && state.armed) {
    const more = count < 4 ? `${count} of at least 4` : "Esc when done";
    return `Click: ${formatKeypointName(state.armed)}   ·   Space skips it   ·   ${more}`;
  }
  if (getSelectedBox()?.kind === "ghost") return "Not placed here. Click its keypoints (C), or move the dashed box.";
  return state.key === null && !getLabeledKeys().size ? "Choose an aircraft type on the left, and press New." : "";
}

export function drawPanels() {
  const frameBoxes = state.frames.get(state.frame);
  const sequences = [...state.sequences];
  renderChildren($("sequence"), sequences, () => sequences.map(([name, done]) => new Option(`${done ? "✓ " : ""}${name}`, name)));
  $("sequence").value = state.sequence;
  if (!state.saving) $("reviewed").checked = state.sequences.get(state.sequence);
  $("saved").textContent = state.saving ? "Saving…" : state.saveFailed ? "Last edit not saved" : "All edits saved";
  $("saved").className = state.saveFailed ? "failed" : "";
  $("undo").disabled = !state.canUndo && !state.undoSteps.some((step) => step.pixels);
  $("redo").disabled = !state.canRedo && !state.redoSteps.length;
  if (document.activeElement !== $("frame")) $("frame").value = state.frame;
  const kind = !frameBoxes ? "unlabelled" : !frameBoxes.size ? "no aircraft" : !frameBoxes.has(state.key) ? "labelled" : frameBoxes.get(state.key) ? "keyframe" : "interpolated";
  $("frame-state").textContent = `to ${state.numbers.at(-1) ?? 0} · ${kind}`;
  $("keyframe").disabled = !getSelectedBox();
  $("remove").disabled = !frameBoxes?.has(state.key);
  Object.assign($("empty"), { disabled: frameBoxes?.size > 0, ariaPressed: String(frameBoxes?.size === 0) });
  $("marking").ariaPressed = String(state.mode === "marks");
  Object.assign($("download"), { disabled: !state.marks.size, textContent: `Download ${state.marks.size}` });
  $("hint").textContent = getHint();
  drawTracks(frameBoxes);
  drawPrelabels();
}
