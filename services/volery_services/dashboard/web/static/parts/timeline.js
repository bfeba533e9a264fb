// A job's attempts over time, in a row for each node.

import { h } from "../core/dom.js";
import { byName, bytes, clock, count, now, plural, span, sum } from "../core/format.js";
import { card, nodeLink } from "./blocks.js";
import { toOutput } from "./output.js";
import { icon, tone } from "./states.js";

const NODES_SHOWN = 12;
const FAILURES_SHOWN = 5;

export function timeline({ status, attempts }, mayRead) {
  const isArray = sum(Object.values(status.tasks)) > 1;
  const placed = sum(Object.values(status.tasks)) - status.tasks.queued;
  const isPart = attempts.length < placed;
  const firstPlaced = Math.min(...attempts.map((attempt) => attempt.placed_at));
  const start = isPart ? firstPlaced : status.submitted_at;
  const end = Math.max(status.ended_at ?? now(), ...attempts.map((attempt) => attempt.ended_at ?? 0), start + 0.001);
  const place = (from, to, lane = 0) => ({
    left: `${(100 * (from - start)) / (end - start)}%`,
    width: `${(100 * (to - from)) / (end - start)}%`,
    "--lane": lane,
  });
  const nameOf = ({ task, attempt }) =>
    isArray ? `task ${task}${attempt > 1 ? `, attempt ${attempt}` : ""}` : `attempt ${attempt}`;
  const bar = ([attempt, lane]) => {
    const words = `${nameOf(attempt)}: ${describe(attempt, end)}`;
    const props = { key: nameOf(attempt), class: tone(attempt.state), title: words, "aria-label": words };
    const way = mayRead && toOutput(isArray ? attempt.task : null, attempt.attempt);
    const style = place(attempt.placed_at, attempt.ended_at ?? end, lane);
    return h("a.bar", { ...props, ...way, style }, h("span", icon(attempt.state), nameOf(attempt)));
  };
  const row = ([node, own]) => {
    const packed = inLanes(own);
    const style = { "--lanes": 1 + Math.max(...packed.map(([, lane]) => lane)) };
    return h("li", { key: node }, nodeLink(node), h("div.lanes", { style }, packed.map(bar)));
  };
  const nodes = byNode(attempts);
  const queued = h("span.bar.idle", { style: place(start, firstPlaced) }, h("span", span(firstPlaced - start)));
  const failedAttempts = isArray || !mayRead ? [] : attempts.filter(({ state }) => state === "failed" || state === "cancelled");
  const failedRow = (attempt) =>
    h("li", { key: attempt.attempt }, icon(attempt.state), h("span.grow", h("b", nameOf(attempt)), `: ${attempt.reason}`), h("span.faint.when", clock(attempt.ended_at)));
  return card(
    ["Attempts", isPart && h("span.faint", "a sample of its tasks")],
    h(
      "ul.timeline",
      firstPlaced - start > (end - start) / 100 && h("li", { key: "/queue" }, h("span.faint", "queued"), h("div.lanes", queued)),
      nodes.slice(0, NODES_SHOWN).map(row),
      h("li", { key: "/times" }, h("span"), h("div.times", h("span", clock(start)), h("span", span(end - start)), h("span", status.ended_at ? clock(end) : "now"))),
    ),
    nodes.length > NODES_SHOWN && h("p.faint", `${count(NODES_SHOWN)} of ${plural(nodes.length, "node")} are shown.`),
    attempts.length > 1 && failedAttempts.length > 0 && h("ul.rows", failedAttempts.slice(-FAILURES_SHOWN).map(failedRow)),
  );
}

function describe({ reason, placed_at, ended_at, cpu_s, peak_memory_bytes }, end) {
  const use = [cpu_s != null && `${span(cpu_s)} of CPU`, peak_memory_bytes && `${bytes(peak_memory_bytes)} at most`];
  return [reason, span((ended_at ?? end) - placed_at), ...use].filter(Boolean).join("; ");
}

function byNode(attempts) {
  const found = new Map();
  for (const attempt of attempts) {
    for (const node of attempt.nodes) found.set(node, [...(found.get(node) ?? []), attempt]);
  }
  return [...found].sort(([one], [other]) => byName(one, other));
}

/** Pairs each attempt with the first lane of the row that is free when it begins. */
function inLanes(attempts) {
  const freeAt = [];
  return attempts
    .toSorted((one, other) => one.placed_at - other.placed_at)
    .map((attempt) => {
      const free = freeAt.findIndex((at) => at <= attempt.placed_at);
      const lane = free < 0 ? freeAt.length : free;
      freeAt[lane] = attempt.ended_at ?? Infinity;
      return [attempt, lane];
    });
}
