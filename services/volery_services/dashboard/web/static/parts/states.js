// The states of jobs and nodes. Each has a shape as well as a colour.

import { h } from "../core/dom.js";
import { count, sum } from "../core/format.js";

const RING = "M8 2.25a5.75 5.75 0 1 0 0 11.5a5.75 5.75 0 0 0 0-11.5";
const CROSS = "M4 4l8 8M12 4l-8 8";
const TICK = "M3 8.5l3.5 3.5L13 4.5";
const PLAY = "M5 3.5v9l7.5-4.5zM7 6.5v3l2.5-1.5z";
const ALARM = "M8 2.5l6 10.75H2zM8 7v2.25M8 11.25v.01";

const LOOKS = {
  queued: ["idle", RING],
  scheduled: ["active", `${RING}M8 5v3l2 1.5`],
  running: ["active", PLAY],
  completed: ["good", TICK],
  failed: ["bad", CROSS],
  cancelled: ["off", `${RING}M4 12l8-8`],
  available: ["good", TICK],
  busy: ["active", PLAY],
  draining: ["warn", "M8 2.5v8M4.5 7.5l3.5 3.5 3.5-3.5M3.5 13.5h9"],
  maintenance: ["off", "M5.5 3.5v9M10.5 3.5v9"],
  unreachable: ["warn", ALARM],
  well: ["good", TICK],
  warning: ["warn", ALARM],
  critical: ["bad", `${RING}M8 5v3.25M8 10.75v.01`],
  unknown: ["idle", `${RING}M5.5 8h5`],
};

export const JOB_STATES = ["running", "scheduled", "queued", "completed", "failed", "cancelled"];
export const BY_PROGRESS = ["completed", "failed", "cancelled", "running", "scheduled", "queued"];
export const NODE_STATES = ["available", "busy", "draining", "maintenance", "unreachable", "failed"];

export const hasEnded = (state) => ["completed", "failed", "cancelled"].includes(state);
export const tone = (state) => (LOOKS[state] ?? LOOKS.unknown)[0];

export function icon(state) {
  const [, d] = LOOKS[state] ?? LOOKS.unknown;
  const props = { viewBox: "0 0 16 16", "aria-hidden": "true", class: tone(state) };
  return h("svg.icon", props, h("path", { d }));
}

export function badge(state) {
  return h("span.badge", { class: tone(state) }, icon(state), state);
}

/** Draws one bar with a segment for each state. Even the smallest segment stays visible. */
export function shares(counts, states) {
  const present = states.filter((state) => counts[state]);
  const label = present.map((state) => `${count(counts[state])} ${state}`).join(", ") || "none";
  const total = sum(present.map((state) => counts[state]));
  const part = (state) =>
    h("i", { key: state, class: tone(state), style: { "flex-grow": (1000 * counts[state]) / total } });
  return h("div.shares", { role: "img", "aria-label": label, title: label }, present.map(part));
}

/** Lists the count of each state, to go under that bar. With `linkTo`, each count is a link. */
export function tally(counts, states, linkTo) {
  const entry = (state) => {
    const words = [icon(state), h("b", count(counts[state])), ` ${state}`];
    return h("li", { key: state }, linkTo ? h("a", { href: linkTo(state) }, words) : words);
  };
  return h("ul.tally", states.filter((state) => counts[state]).map(entry));
}
