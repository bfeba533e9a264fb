import { h } from "../core/dom.js";
import { ago, clock, percent, runTime, span, sum } from "../core/format.js";
import { keep, watch } from "../core/live.js";
import { link, linkWith, parseInteger } from "../core/place.js";
import { chip, empty, jobLink, pager, pending, searchBox, stateChips, table } from "../parts/blocks.js";
import { BY_PROGRESS, JOB_STATES, badge, shares } from "../parts/states.js";

const PAGE = 50;

const COLUMNS = [
  ["Job", jobLink, "lead"],
  ["State", (job) => badge(job.state), "state"],
  ["Why", (job) => h("span.clamp", { title: job.reason }, job.reason), "why"],
  ["Progress", progress, "gauge wide-only"],
  ["User", (job) => h("a.plain", { href: linkWith({ user: job.user, cursor: null }) }, job.user), "short wide-only"],
  ["Ran for", (job) => job.started_at != null && span(runTime(job)), "figure wide-only"],
  ["Submitted", (job) => h("span", { title: clock(job.submitted_at) }, ago(job.submitted_at)), "figure wide-only"],
];

export function jobs({ query, me, health }) {
  const state = JOB_STATES.find((known) => known === query.state);
  const [search, user, cursor] = [query.search?.trim() || null, query.user, parseInteger(query.cursor)];
  const newest = keep("newest job", () => ({ id: null }));
  const heldAt = isReading() && newest.id ? newest.id + 1 : null;
  const feed = watch("jobs", { search, user, states: state ? [state] : [], cursor: cursor ?? heldAt, limit: PAGE });
  newest.id = feed.value?.jobs[0]?.id;
  const isFiltered = Boolean(search || user);
  const whose = user ?? me?.name;
  return [
    h("header.between", h("h1", "Jobs"), heldAt && !cursor && h("span.faint", "New jobs are held back while you are in the list.")),
    h(
      "div.filters",
      searchBox("Search by name, id or user", query.search),
      stateChips(JOB_STATES, state, isFiltered ? null : health.figures?.jobs),
      whose && chip({ user: user ? null : whose }, Boolean(user), whose === me?.name ? "only mine" : `only ${whose}`),
    ),
    h("section.card.flush", list(feed, isFiltered || state || cursor)),
    pager(cursor, feed.value?.cursor, ["Newest", "Older"]),
  ];
}

/** Returns whether the user has focused a row or selected text, which new rows would push away. */
function isReading() {
  const [rows, selection] = [document.querySelector("tbody"), getSelection()];
  const hasSelection = !selection.isCollapsed && rows?.contains(selection.anchorNode);
  return hasSelection || rows?.querySelector(".named:focus");
}

function list(feed, isFiltered) {
  if (!feed.value) return pending(feed, "scheduler");
  if (feed.value.jobs.length) return table("Jobs", COLUMNS, feed.value.jobs, (job) => job.id);
  if (isFiltered) return empty("No job matches", h("a", { href: link("jobs") }, "Show all jobs"));
  return empty("No jobs yet", "Try ", h("code", "volery run -- hostname"), ", and it will show here.");
}

function progress({ tasks }) {
  const [all, ended] = [sum(Object.values(tasks)), tasks.completed + tasks.failed + tasks.cancelled];
  return all > 1 && h("div.progress", shares(tasks, BY_PROGRESS), ended > 0 && h("span.faint", percent(ended, all)));
}
