// Entry point: binds the controls and opens the frame in the URL hash.

import { enqueue, get } from "./api.js";
import { $ } from "./dom.js";
import { applyAction, commitAdjustment, goTo, openSequence, redraw, saveAction, stepFrames, stepHistory } from "./editing.js";
import { drawFields } from "./fields.js";
import { checkAll, drawFindings } from "./findings.js";
import { createTrack, drawKeypoints, flipPose, solvePose, toggleClicking } from "./keypoints.js";
import { markEmpty } from "./keys.js";
import { downloadMarks, toggleMarking } from "./marks.js";
import { createTypeOptions, drawPanels, updateTrack } from "./panels.js";
import "./pointer.js";
import { drawStage, zoomToAircraft, zoomToImage } from "./stage.js";
import { onChange, scheduleRender, state } from "./state.js";
import { drawTimeline } from "./timeline.js";
import { drawTop } from "./top.js";

const CLICKS = {
  undo: () => stepHistory("Undo"),
  redo: () => stepHistory("Redo"),
  help: () => $("keys").showModal(),
  keys: () => $("keys").close(),
  new: createTrack,
  clicking: toggleClicking,
  refit: solvePose,
  flip: flipPose,
  "zoom-aircraft": zoomToAircraft,
  "zoom-image": zoomToImage,
  previous: () => stepFrames(-1),
  next: () => stepFrames(1),
  keyframe: () => applyAction("Adjust"),
  remove: (event) => applyAction("Remove", { whole_track: event.shiftKey }),
  empty: (event) => markEmpty(event.shiftKey),
  "check-all": checkAll,
  marking: toggleMarking,
  download: downloadMarks,
};

const CHANGES = {
  sequence: ({ value }) => openSequence(value).then(zoomToImage),
  reviewed: ({ checked }) => saveAction({ type: "Review", reviewed: checked }),
  frame: ({ valueAsNumber }) => goTo(state.numbers.find((number) => number >= valueAsNumber) ?? state.frame),
  "new-type": scheduleRender,
  "track-id": ({ value }) => (value.trim() ? updateTrack({ track_id: value.trim() }) : scheduleRender()),
  "track-type": ({ value }) => updateTrack({ aircraft_type: value }),
};

for (const [id, command] of Object.entries(CLICKS)) $(id).addEventListener("click", command);
for (const [id, command] of Object.entries(CHANGES)) {
  $(id).addEventListener("change", ({ target }) => {
    command(target);
    target.blur();
  });
}
$("frame").addEventListener("keydown", ({ key, target }) => key === "Enter" && target.blur());
// A button that is clicked does not take the keyboard, so that Space and Enter keep their meaning.
addEventListener("mousedown", (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  document.activeElement.blur();
});
addEventListener("resize", scheduleRender);
addEventListener("focus", redraw);
addEventListener("beforeunload", (event) => {
  commitAdjustment();
  if (state.saving) event.preventDefault();
});

let addressTimer;
function updateUrlHash() {
  clearTimeout(addressTimer);
  const hash = `#${new URLSearchParams({ sequence: state.sequence, frame: state.frame })}`;
  if (state.drawing && hash !== location.hash) addressTimer = setTimeout(() => window.history.replaceState(null, "", hash), 300);
}

enqueue(async () => {
  const overview = await get("overview");
  Object.assign(state, { sequences: new Map(overview.sequences), types: new Map(overview.types) });
  $("dataset").textContent = overview.name;
  document.title = `${overview.name} · laa3d label`;
  for (const id of ["new-type", "track-type"]) $(id).append(...createTypeOptions());
  const views = [drawKeypoints, drawStage, drawTop, drawTimeline, drawFields, drawPanels, updateUrlHash];
  for (const view of [...views, () => drawFindings(openSequence)]) onChange(view);

  const hashParameters = new URLSearchParams(location.hash.slice(1));
  const [first] = overview.sequences.find(([, reviewed]) => !reviewed) ?? overview.sequences[0] ?? [];
  const sequence = state.sequences.has(hashParameters.get("sequence")) ? hashParameters.get("sequence") : first;
  if (sequence !== undefined) openSequence(sequence, Number(hashParameters.get("frame")));
});
