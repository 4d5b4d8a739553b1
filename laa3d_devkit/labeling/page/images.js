// Decoded frames. An LRU cache with prefetching keeps stepping fast.

import { request } from "./api.js";
import { state } from "./state.js";

const MAX_CACHED_IMAGES = 16;
const cache = new Map();

export function loadImage(sequence, frame) {
  const id = `${sequence}/${frame}`;
  const decoded = async () => createImageBitmap(await (await request("image", { sequence, frame })).blob());
  const image = cache.get(id) ?? decoded();
  cache.delete(id);
  cache.set(id, image);
  if (cache.size > MAX_CACHED_IMAGES) cache.delete(cache.keys().next().value);
  return image;
}

export function prefetch(sequence, frame) {
  const frameIndex = state.numbers.indexOf(frame);
  for (const number of [1, -1, 5].map((step) => state.numbers[frameIndex + step])) {
    if (number !== undefined && frame === state.frame) loadImage(sequence, number).catch(() => {});
  }
}
