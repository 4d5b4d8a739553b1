// The findings of `laa3d check`. Clicking one opens its next location.

import { get, trackBusy } from "./api.js";
import { $, createElement, renderChildren } from "./dom.js";
import { state } from "./state.js";

const PAUSE_MS = 800;
let timer;
let lastRequestId = 0;
let isShowingAll = false;
let imageFindings = []; // no edit changes these, and reading every image is slow

async function fetchFindings(sequence, images) {
  const requestId = ++lastRequestId;
  const findings = await get("findings", { sequence, images });
  if (images && sequence === state.sequence) imageFindings = findings.filter(({ rule }) => rule.startsWith("image-"));
  if (requestId === lastRequestId) state.findings = images ? findings : [...imageFindings, ...findings];
}

export function checkSequence() {
  clearTimeout(timer);
  [imageFindings, state.findings, isShowingAll] = [[], null, false];
  trackBusy(fetchFindings(state.sequence, true));
}

export function checkAll() {
  clearTimeout(timer);
  [state.findings, isShowingAll] = [null, true];
  trackBusy(fetchFindings(null, true));
}

export function scheduleCheck() {
  clearTimeout(timer);
  if (isShowingAll) [imageFindings, isShowingAll] = [[], false];
  timer = setTimeout(() => trackBusy(fetchFindings(state.sequence, false)), PAUSE_MS);
}

export function drawFindings(open) {
  renderChildren($("findings"), state.findings, () => {
    const placeholder = state.findings ? "No problems found." : "Checking…";
    if (!state.findings?.length) return [createElement("p", { className: "faint" }, placeholder)];
    return state.findings.map(({ severity, rule, message, count, places }) => {
      let visits = 0;
      const onclick = () => places.length && open(...places[visits++ % places.length], isShowingAll);
      const heading = `${rule} × ${count.toLocaleString("en")}`;
      return createElement("button", { className: severity, onclick }, heading, createElement("small", {}, message));
    });
  });
}
