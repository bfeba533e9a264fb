// Keeps the page current. While a view is drawn, it asks for data and state with `watch` or `keep`.
// Whatever a later drawing does not ask for again is stopped and dropped.

import { ask } from "./gateway.js";

const EVERY_MS = 1000;
const SLOWEST_MS = 5000;
// A slow answer means a busy service, so the pause between polls is this multiple of the wait.
const REST_PER_WAIT = 8;
const TRANSIENT = new Set(["dashboard_away", "bus_away", "unavailable", "rate_limited"]);

const kept = new Map();
let draw, asked, frame;

export function start(drawing) {
  draw = drawing;
  document.addEventListener("visibilitychange", refresh);
  drawNow();
}

export function redraw() {
  frame ??= requestAnimationFrame(drawNow);
}

export function drawNow() {
  cancelAnimationFrame(frame);
  [frame, asked] = [null, new Set()];
  draw();
  for (const [name, thing] of kept) {
    if (asked.has(name)) continue;
    thing.stop?.();
    kept.delete(name);
  }
}

/** Returns the object that `make` created for this name. Its `stop` is called when it is dropped. */
export function keep(name, make) {
  asked.add(name);
  if (!kept.has(name)) kept.set(name, make());
  return kept.get(name);
}

/** Polls a verb, and returns its latest `value` or `error`. A value stays until the next arrives. */
export function watch(verb, request = {}, { name = verb, everyMs = EVERY_MS } = {}) {
  const feed = keep(`feed ${name}`, () => new Feed(verb, everyMs));
  feed.follow(JSON.stringify(request));
  return feed;
}

/** Polls everything again now, as after an action. */
export function refresh() {
  for (const thing of kept.values()) if (thing instanceof Feed) thing.poll();
}

/** Returns the error that keeps some data in this drawing out of date, if there is one. */
export function staleError() {
  return [...asked].map((name) => kept.get(name)).find((thing) => thing instanceof Feed && thing.value && thing.error)?.error;
}

export function isTransient(error) {
  return TRANSIENT.has(error?.code);
}

class Feed {
  value = null;
  error = null;
  #request;
  #answered;
  #timer;
  #round;

  constructor(verb, everyMs) {
    Object.assign(this, { verb, everyMs });
  }

  follow(request) {
    if (request === this.#request) return;
    this.#request = request;
    this.poll();
  }

  stop() {
    clearTimeout(this.#timer);
    this.#round?.abort();
  }

  async poll() {
    this.stop();
    if (document.hidden) return;
    const { signal } = (this.#round = new AbortController());
    const began = performance.now();
    const [value, error] = await ask(this.verb, JSON.parse(this.#request), signal).then(
      (reply) => [reply, null],
      (failure) => [isTransient(failure) && this.#answered === this.#request ? this.value : null, failure],
    );
    if (signal.aborted) return;
    Object.assign(this, { value, error });
    this.#answered = this.#request;
    this.#timer = setTimeout(() => this.poll(), this.#restMs(performance.now() - began));
    redraw();
  }

  /** Returns the pause before the next poll. A rate limit lengthens it, since commands share the limit. */
  #restMs(waitedMs) {
    if (this.error) return this.error.code === "rate_limited" ? SLOWEST_MS : EVERY_MS;
    return Math.max(this.everyMs, Math.min(REST_PER_WAIT * waitedMs, SLOWEST_MS));
  }
}
