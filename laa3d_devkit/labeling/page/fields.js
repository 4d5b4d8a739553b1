// The selected box as numbers. Each can be typed, or changed by dragging its name.

import { showToast } from "./api.js";
import { $, createElement, onDrag } from "./dom.js";
import { accumulateAdjustment, commitAdjustment } from "./editing.js";
import { getSelectedBox } from "./state.js";

const makeAxisVector = (axis, value, others) => [0, 1, 2].map((i) => (i === axis ? value : others));

// A field is changed by a difference or by a ratio; `perPx` is how much one pixel of a drag gives.
const FIELDS = [
  ...["x", "y", "z"].map((name, axis) => ({
    name, unit: "m", read: (box) => box.center[axis], perPx: (box) => Math.max(...box.size) / 200,
    change: (amount) => ({ shift_m: makeAxisVector(axis, amount, 0) }),
  })),
  ...["yaw", "pitch", "roll"].map((name, axis) => ({
    name, unit: "°", read: (box) => box.angles_deg?.[axis], perPx: () => 0.3,
    change: (amount) => ({ yaw_pitch_roll_deg: makeAxisVector(axis, amount, 0) }),
  })),
  ...["length", "width", "height"].map((name, axis) => ({
    name, unit: "m", read: (box) => box.size[axis], ratio: true, about: "Of the entire track",
    change: (amount) => ({ size_factor: makeAxisVector(axis, amount, 1) }),
  })),
  {
    name: "range", unit: "m", read: (box) => box.range_m, ratio: true, about: "Along the line of sight",
    change: (amount) => ({ range_factor: amount }),
  },
  {
    name: "true span", unit: "m", read: (box) => Math.max(...box.size), ratio: true,
    about: "The longest side. Scales the track's size and range together, so that its picture stays",
    change: (amount) => ({ scale: amount }),
  },
];

for (const field of FIELDS) {
  const grip = createElement("span", {}, `${field.name} ${field.unit}`);
  field.input = createElement("input", { type: "number", step: "any", name: field.name });
  field.input.onchange = () => {
    const [typed, now] = [field.input.valueAsNumber, field.read(getSelectedBox()) ?? 0];
    field.input.blur();
    if (!Number.isFinite(typed) || (field.ratio && typed <= 0)) return drawFields();
    if (field.ratio && Math.abs(Math.log10(typed / now)) >= 6) {
      showToast(`${field.name} cannot change from ${now.toFixed(2)} to ${typed} ${field.unit}. Give a value in meters.`);
      return drawFields();
    }
    accumulateAdjustment(field.change(field.ratio ? typed / now : typed - now));
    commitAdjustment();
  };
  onDrag(grip, () => getSelectedBox() && {
    move: (dx) => accumulateAdjustment(field.change(field.ratio ? 1.002 ** dx : dx * field.perPx(getSelectedBox()))),
    end: commitAdjustment,
  });
  $("fields").append(createElement("label", { className: field.name, title: field.about ?? "" }, grip, field.input));
}

export function drawFields() {
  const box = getSelectedBox();
  for (const { input, read, unit } of FIELDS) {
    input.disabled = !box;
    if (input !== document.activeElement) input.value = (box && read(box))?.toFixed(unit === "m" ? 2 : 1) ?? "";
  }
}
