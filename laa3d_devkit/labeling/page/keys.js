// The keyboard. One table gives both the commands and the help.

import { showToast } from "./api.js";
import { $, createElement } from "./dom.js";
import { accumulateAdjustment, applyAction, commitAdjustment, goToKeyframe, saveAction, selectTrack, stepFrames, stepHistory } from "./editing.js";
import { activateNextKeypoint, createTrack, flipPose, solvePose, toggleClicking } from "./keypoints.js";
import { toggleMarking } from "./marks.js";
import { acceptPrelabel, getPrelabels } from "./panels.js";
import { view, zoomToAircraft, zoomToImage } from "./stage.js";
import { getSelectedBox, scheduleRender, state } from "./state.js";

const adjust = (change) => (direction, large) => getSelectedBox() && accumulateAdjustment(change(direction * (large ? 10 : 1)));

export function markEmpty(onwards) {
  commitAdjustment();
  const { frame } = state;
  saveAction(() => ({ type: "MarkEmpty", frame, empty: !state.frames.get(frame), onwards }));
}

function handleEnter(includeTrack) {
  if (!state.prelabelFrames.includes(state.frame)) return applyAction("Adjust");
  if (state.drawing?.frame !== state.frame) return showToast("This frame's pre-labels were not shown yet. Press Enter again.");
  // A pre-label of an aircraft that has a keyframe here adds nothing, unless its whole track is accepted.
  const best = getPrelabels().find((box) => !box.covered) ?? (includeTrack && getPrelabels().find((box) => box.track_id !== null));
  if (best) acceptPrelabel(best, includeTrack);
  else applyAction("Adjust");
}

// Keys, their names, what they do, and the command. The first key of a pair has direction -1, the second 1.
const KEYS = [
  [["arrowleft", "arrowright"], "← →", "previous, next frame (Shift: 5)", (direction, large) => stepFrames(direction * (large ? 5 : 1))],
  [["arrowup", "arrowdown"], "↑ ↓", "previous, next keyframe", goToKeyframe],
  [["n"], "N", "new aircraft", createTrack],
  [["c"], "C", "click keypoints", toggleClicking],
  [[" "], "Space", "skip a keypoint that cannot be seen", () => activateNextKeypoint()],
  [["p"], "P", "place by the clicks again, as after changing the size", solvePose],
  [["f"], "F", "the other pose that fits the clicks", flipPose],
  [["escape"], "Esc", "stop clicking; select nothing", () => (state.mode ? (state.mode = null) : selectTrack(null))],
  [["a", "d"], "A D", "move left, right", adjust((amount) => ({ shift_px: [amount / Math.max(1, view.scale), 0] }))],
  [["w", "s"], "W S", "move up, down", adjust((amount) => ({ shift_px: [0, amount / Math.max(1, view.scale)] }))],
  [["q", "e"], "Q E", "nearer, farther", adjust((amount) => ({ range_factor: 1.005 ** amount }))],
  [["j", "l"], "J L", "nose left, right", adjust((amount) => ({ yaw_pitch_roll_deg: [amount, 0, 0] }))],
  [["k", "i"], "K I", "nose down, up", adjust((amount) => ({ yaw_pitch_roll_deg: [0, amount, 0] }))],
  [["u", "o"], "U O", "bank left, right", adjust((amount) => ({ yaw_pitch_roll_deg: [0, 0, amount] }))],
  [["r", "t"], "R T", "smaller, larger: the entire track", adjust((amount) => ({ size_factor: Array(3).fill(1.005 ** amount) }))],
  [["enter"], "Enter", "make a keyframe, or accept the best pre-label (Shift: its track)", (_, shift) => handleEnter(shift)],
  [["delete", "backspace"], "Del", "remove a keyframe or an interpolated run (Shift: the track)", (_, shift) => applyAction("Remove", { whole_track: shift })],
  [["g"], "G", "interpolate across this gap", () => applyAction("Fill")],
  [["x"], "X", "no aircraft in this frame (Shift: up to the next label)", (_, shift) => markEmpty(shift)],
  [["z", "0"], "Z 0", "zoom to the aircraft, to the full image", (direction) => (direction < 0 ? zoomToAircraft() : zoomToImage())],
  [["h"], "H", "hide or show the lines", () => (state.overlay = !state.overlay)],
  [["m"], "M", "mark centres for a flight log", toggleMarking],
  [["?"], "?", "this list", () => $("keys").showModal()],
];

const rows = [...KEYS, [[], "Ctrl+Z", "undo (Shift: redo)"]];
$("key-list").append(...rows.flatMap(([, names, about]) => [createElement("dt", {}, names), createElement("dd", {}, about)]));

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const pressesButton = event.target.matches("button") && (key === "enter" || key === " ");
  if (event.target.matches("input, select") || pressesButton || $("keys").open || event.altKey) return;
  if (event.ctrlKey || event.metaKey) {
    if (key !== "z") return;
    stepHistory(event.shiftKey ? "Redo" : "Undo");
  } else {
    const [keys, , , command] = KEYS.find(([subset]) => subset.includes(key)) ?? [];
    if (!command) return;
    command(keys.indexOf(key) ? 1 : -1, event.shiftKey);
  }
  event.preventDefault();
  scheduleRender();
});

addEventListener("keyup", commitAdjustment);
addEventListener("blur", commitAdjustment);
