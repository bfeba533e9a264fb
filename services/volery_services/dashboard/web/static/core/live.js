// Keeps the page current. While it is drawn, a view says what it needs with `watch` or `keep`.
// That goes on for as long as each drawing asks for it again.

import { ask } from "./gateway.js";

const EVERY_MS = 1000;
const SLOWEST_MS = 5000;
// A slow answer is a busy service, so it is asked less often.
const REST_PER_WAIT = 8;
const PASSING = new Set(["dashboard_away", "bus_away", "unavailable", "rate_limited"]);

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

/** What `make` gave when this name was first asked for. Its `stop` is called at the end. */
export function keep(name, make) {
  asked.add(name);
  if (!kept.has(name)) kept.set(name, make());
  return kept.get(name);
}

/** The latest `value` or `error` of a request. Under one name, a value stays until the next. */
export function watch(verb, request = {}, { name = verb, everyMs = EVERY_MS } = {}) {
  const feed = keep(`feed ${name}`, () => new Feed(verb, everyMs));
  feed.follow(JSON.stringify(request));
  return feed;
}

/** Ask for everything again now, as after a change. */
export function refresh() {
  for (const thing of kept.values()) if (thing instanceof Feed) thing.poll();
}

/** Why something in this drawing is out of date, if it is. */
export function lapse() {
  return [...asked].map((name) => kept.get(name)).find((thing) => thing instanceof Feed && thing.value && thing.error)?.error;
}

export function isPassing(error) {
  return PASSING.has(error?.code);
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
      (refusal) => [isPassing(refusal) && this.#answered === this.#request ? this.value : null, refusal],
    );
    if (signal.aborted) return;
    Object.assign(this, { value, error });
    this.#answered = this.#request;
    this.#timer = setTimeout(() => this.poll(), this.#restMs(performance.now() - began));
    redraw();
  }

  /** At a user's limit the page holds back, since their commands count against it too. */
  #restMs(waitedMs) {
    if (this.error) return this.error.code === "rate_limited" ? SLOWEST_MS : EVERY_MS;
    return Math.max(this.everyMs, Math.min(REST_PER_WAIT * waitedMs, SLOWEST_MS));
  }
}
