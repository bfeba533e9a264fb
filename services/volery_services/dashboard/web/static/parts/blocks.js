// The pieces that every view is built from.

import { h } from "../core/dom.js";
import { count, percent, sentence } from "../core/format.js";
import { isTransient } from "../core/live.js";
import { link, linkWith, replaceQuery } from "../core/place.js";
import { icon } from "./states.js";

const TYPING_MS = 200;
let typing;

export function card(title, ...content) {
  const [heading, ...extras] = [title].flat();
  return h("section.card", { key: heading }, h("header", h("h2", heading), extras), content);
}

export function empty(title, ...advice) {
  return h("div.empty", h("strong", title), h("p", advice));
}

/** Shows a loading or error message in place of a feed that has no value. */
export function pending({ error }, service) {
  if (!error) return h("div.empty.loading", "Loading…");
  if (error.code === "unavailable") {
    const advice = ["This fills in by itself once ", h("code", `volery serve ${service}`), " runs."];
    return empty(`The ${service} service does not answer`, advice);
  }
  return empty(sentence(error.message), isTransient(error) && "Trying again.");
}

/** Builds a table. Each of `columns` is `[heading, function that gives the cell, class]`. */
export function table(label, columns, rows, keyOf) {
  const head = ([heading, , kind]) => h("th", { key: heading, scope: "col", class: kind }, heading);
  const row = (item) =>
    h(
      "tr",
      { key: keyOf(item) },
      columns.map(([heading, cell, kind]) => h("td", { key: heading, class: kind }, cell(item))),
    );
  const body = h("tbody", rows.map(row));
  return h("table", { "aria-label": label }, h("thead", h("tr", columns.map(head))), body);
}

/** Builds a definition list from `[term, value]` pairs. A pair with no value is left out. */
export function facts(...pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== false);
  return h("dl.facts", given.map(([term, value]) => h("div", { key: term }, h("dt", term), h("dd", value))));
}

export function meter(used, total, write = count) {
  const fill = h("i", { style: { width: `${Math.min((100 * used) / total, 100)}%` } });
  return h(
    "div.meter",
    { title: percent(used, total) },
    h("span", write(used), h("span.faint", ` of ${write(total)}`)),
    h("div.track", fill),
  );
}

/** Builds a search box that waits for a pause in the typing, since each search scans all jobs or nodes. */
export function searchBox(label, text) {
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && replaceQuery({ search: target.value, cursor: null }), TYPING_MS);
  };
  const props = { type: "search", "aria-label": label, placeholder: label, maxlength: 200 };
  return h("input", { ...props, value: text ?? "", spellcheck: "false", oninput });
}

/** Builds a filter link, one of several choices, that applies `changes` to the query. */
export function chip(changes, isChosen, ...content) {
  const href = linkWith({ ...changes, cursor: null });
  return h("a.chip", { key: JSON.stringify(changes), href, "aria-current": isChosen && "true" }, content);
}

export function stateChips(states, chosen, counts) {
  const isWorthAChip = (state) => !counts || counts[state] || state === chosen;
  const one = (state) =>
    chip({ state }, state === chosen, icon(state), state, counts && h("b", count(counts[state] ?? 0)));
  const all = chip({ state: null }, !chosen, "all");
  return h("nav.chips", { "aria-label": "State" }, all, states.filter(isWorthAChip).map(one));
}

export function pager(cursor, next, [firstWords, nextWords]) {
  const toTop = () => scrollTo(0, 0);
  const step = (to, words) =>
    h("a.button", { key: words, href: linkWith({ cursor: to }), onclick: toTop }, words);
  const steps = [cursor != null && step(null, firstWords), next != null && step(next, nextWords)];
  return steps.some(Boolean) && h("nav.pager", { "aria-label": "Pages" }, steps);
}

/** Shows a job's id and name. Another user's job has an empty name, and shows as private. */
export function jobName({ id, name }) {
  return [h("span.id", id), " ", name ? h("bdi", name) : h("i", name == null ? "no longer kept" : "private")];
}

export function jobLink(job) {
  return h("a.named", { href: link("jobs", job.id) }, jobName(job));
}

export function nodeLink(name) {
  return h("a", { key: name, href: link("nodes", name) }, h("bdi", name));
}

/** Joins `shown` with commas, and says how many more of `total` there are. */
export function several(shown, total = shown.length) {
  const more = total > shown.length && ` and ${count(total - shown.length)} more`;
  return [shown.map((thing, number) => [number > 0 && ", ", thing]), more];
}
