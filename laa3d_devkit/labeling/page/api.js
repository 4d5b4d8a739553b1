// Requests to the server. Those that depend on the revision go one at a time, in the order of the user's actions.

import { $ } from "./dom.js";
import { scheduleRender, state } from "./state.js";

const TOAST_MS = 6000;
const OFFLINE_MESSAGE = "The server does not answer. Start laa3d label again, and open the address that it prints.";
let queue = Promise.resolve();
let toastTimer;

export function showToast(message) {
  Object.assign($("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), TOAST_MS);
}

export async function request(name, query = {}, body = undefined) {
  const parameters = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`api/${name}?${new URLSearchParams(parameters)}`, options).catch(() => {
    throw new Error(OFFLINE_MESSAGE);
  });
  if ($("toast").textContent === OFFLINE_MESSAGE) $("toast").hidden = true;
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: "The server failed. Its terminal says why." }));
  throw Object.assign(new Error(error), { conflict: response.status === 409 });
}

export const get = async (name, query) => (await request(name, query)).json();
export const post = async (name, body) => (await request(name, {}, body)).json();

/** Show the page as busy until a promise settles, and its error if it fails. */
export function trackBusy(promise) {
  state.busy++;
  scheduleRender();
  return promise
    .catch((error) => showToast(error.message))
    .finally(() => {
      state.busy--;
      scheduleRender();
    });
}

export const enqueue = (task) => (queue = trackBusy(queue.then(task)));

/** Wrap `task` so that calls made while it is pending are dropped. It must read the state when it runs. */
export function coalesce(task, run = enqueue) {
  let isPending = false;
  return () => {
    if (isPending) return;
    isPending = true;
    run(() => {
      isPending = false;
      return task();
    });
  };
}

/** Return a function like `enqueue` with an independent queue. */
export function createQueue() {
  let tail = Promise.resolve();
  return (task) => (tail = trackBusy(tail.then(task)));
}
