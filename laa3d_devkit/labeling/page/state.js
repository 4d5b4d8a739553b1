// What the page shows. Change it, call `scheduleRender`, and every view is drawn again before the next paint.

export const state = {
  sequences: new Map(), // name -> whether it is reviewed
  types: new Map(), // name -> class
  sequence: null,
  revision: null,
  numbers: [],
  frames: new Map(), // number -> Map(key -> whether it is a keyframe), or null if unlabelled
  tracks: new Map(), // key -> {category, track_id, aircraft_type}
  prelabelFrames: [], // the numbers of the frames with pre-labels
  frame: null,
  key: null, // the selected aircraft
  drawing: null, // the server's lines for `frame`
  image: null,
  imageError: "",
  guide: null,
  mode: null, // "keypoints" or "marks": what a click in the image means
  armed: null, // the keypoint that the next click places
  clicks: new Map(), // see `getCurrentClicks`
  marks: new Map(), // frame -> pixel, for a flight log
  unplacedKeys: new Set(), // the tracks that were created in this tab and have no box yet
  undoSteps: [], // see `stepHistory`
  redoSteps: [],
  findings: [],
  overlay: true,
  canUndo: false,
  canRedo: false,
  saving: 0,
  saveFailed: false,
  busy: 0,
};

const views = [];
let scheduled = false;

export const onChange = (view) => views.push(view);

export function scheduleRender() {
  document.body.ariaBusy = "true";
  if (scheduled) return;
  scheduled = true;
  requestAnimationFrame(() => {
    scheduled = false;
    for (const view of views) view();
    document.body.ariaBusy = String(scheduled || state.busy > 0);
  });
}

/** The selected aircraft's box in this frame, or the ghost of its nearest one. */
export const getSelectedBox = () => state.drawing?.boxes.find((box) => box.key === state.key && box.size);

/** The selected aircraft's clicks in this frame, which pose of them is meant, and how well they fit. */
export function getCurrentClicks() {
  const id = JSON.stringify([state.sequence, state.frame, state.key]);
  if (!state.clicks.has(id)) state.clicks.set(id, { pixels: new Map(), flip: false, fit: null });
  return state.clicks.get(id);
}

/** Add a track with an unused id, which exists only in this tab until it is placed, and return its key. */
export function addUnplacedTrack(aircraft_type) {
  const usedIds = new Set([...state.tracks.values()].map((track) => track.track_id));
  let number = 1;
  while (usedIds.has(String(number))) number++;
  const track = { category: state.types.get(aircraft_type), track_id: String(number), aircraft_type };
  const key = `${track.category}:${track.track_id}`;
  state.tracks.set(key, track);
  state.unplacedKeys.add(key);
  return key;
}

export const formatTrackTitle = (track) => `${track.track_id ?? "–"} · ${track.aircraft_type ?? track.category}`;
