// Small helpers for elements, drags and canvases. Text is only ever set as text.

export const $ = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const color = Object.fromEntries(
  ["back", "raised", "line", "text", "faint", "accent", "x", "y", "z"].map((name) => [
    name,
    getComputedStyle(document.documentElement).getPropertyValue(`--${name}`),
  ]),
);

/** Replace an element's children only if what they show has changed, so that no click is lost between two. */
export function renderChildren(parent, content, make) {
  const signature = JSON.stringify(content);
  if (parent.signature !== signature) parent.replaceChildren(...make());
  parent.signature = signature;
}

export function getPointerPosition(event, target = event.currentTarget) {
  const { left, top } = target.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

export const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

/** `start` returns what to do: `move(dx, dy, at)` and `end()` for a drag, or `click(at)` if the pointer stays. */
export function onDrag(target, start) {
  target.addEventListener("pointerdown", (down) => {
    if (down.button === 2) return;
    document.activeElement.blur();
    down.preventDefault();
    let last = getPointerPosition(down);
    let dragged = false;
    const { move, end, click } = start(last, down) ?? {};
    const listening = new AbortController();
    const on = (type, handler) => target.addEventListener(type, handler, { signal: listening.signal });
    target.setPointerCapture(down.pointerId);
    on("pointermove", (event) => {
      const at = getPointerPosition(event);
      dragged ||= distance(at, last) > 3;
      if (!dragged) return;
      move?.(at[0] - last[0], at[1] - last[1], at);
      last = at;
    });
    for (const type of ["pointerup", "pointercancel"]) {
      on(type, () => {
        listening.abort();
        if (dragged) end?.();
        else if (type === "pointerup" && down.button === 0) click?.(last);
      });
    }
  });
}

/** Return whether `canvas` was last painted from identical `values` at its current size. Painting is the page's main cost. */
export function isUpToDate(canvas, ...values) {
  const now = [canvas.clientWidth, canvas.clientHeight, devicePixelRatio, ...values];
  const same = now.every((value, i) => value === canvas.paintedFrom?.[i]);
  canvas.paintedFrom = now;
  return same;
}

/** Return a cleared context in CSS pixels, and its size. */
export function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const sizePx = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== sizePx[0] || canvas.height !== sizePx[1]) [canvas.width, canvas.height] = sizePx;
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { lineCap: "round", font: "12px system-ui, sans-serif", textBaseline: "middle" });
  return { context, width, height };
}

/** Lines [x1, y1, x2, y2], each end through `toScreen`. */
export function strokeLines(context, lines, toScreen, style, { width = 1, alpha = 1, dash = [] } = {}) {
  context.save();
  Object.assign(context, { strokeStyle: style, lineWidth: width, globalAlpha: context.globalAlpha * alpha });
  context.setLineDash(dash);
  context.beginPath();
  for (const [x1, y1, x2, y2] of lines) {
    context.moveTo(...toScreen([x1, y1]));
    context.lineTo(...toScreen([x2, y2]));
  }
  context.stroke();
  context.restore();
}

/** A box's edges in the colors of their axes, with the hidden ones dimmed. */
export function strokeBox(context, edges, toScreen, options) {
  for (const hidden of [1, 0]) {
    [color.x, color.y, color.z].forEach((style, axis) => {
      const subset = edges.filter((edge) => edge[4] === axis && edge[5] === hidden);
      strokeLines(context, subset, toScreen, options.style ?? style, { ...options, alpha: hidden ? 0.35 : 1 });
    });
  }
}

export function drawDot(context, [x, y], radius, style, { hollow = false } = {}) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: style, strokeStyle: "#000a", lineWidth: hollow ? 3.5 : 2 });
  context.stroke();
  Object.assign(context, { strokeStyle: style, lineWidth: 1.5 });
  if (hollow) context.stroke();
  else context.fill();
}

export function drawCaption(context, text, [x, y], style) {
  Object.assign(context, { fillStyle: style, strokeStyle: "#000c", lineWidth: 3, lineJoin: "round" });
  context.strokeText(text, x, y);
  context.fillText(text, x, y);
}
