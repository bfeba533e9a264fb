// The overview: first the cluster's health, and then the figures behind it.

import { h } from "../core/dom.js";
import { ago, bytes, compact, count, percent, plural, rate, roughSpan, sentence, sum } from "../core/format.js";
import { watch } from "../core/live.js";
import { link } from "../core/place.js";
import { card, chip, empty, facts, jobLink, meter, nodeLink, pending, several } from "../parts/blocks.js";
import { chart } from "../parts/chart.js";
import { JOB_STATES, NODE_STATES, icon, shares, tally, tone } from "../parts/states.js";

const SPANS = new Map([["15 min", 900], ["1 h", 3600], ["6 h", 21_600], ["24 h", 86_400]]);
const RESOURCES = new Map([
  ["cpus", ["CPUs", count]],
  ["memory", ["Memory", bytes]],
  ["gpus", ["GPUs", count]],
  ["disk", ["Disk", bytes]],
  ["bandwidth", ["Bandwidth", rate]],
]);
const STORES = { files: "Files", output: "Output", disk: "The bus's disk" };
const SHOWN = 4;
const CHARTS_ACROSS = 5;

export function overview({ query, me, health }) {
  const span = SPANS.has(query.span) ? query.span : "15 min";
  const feed = watch("overview", { span_s: SPANS.get(span) }, { everyMs: 2000 });
  const cleared = watch("alerts", {}, { everyMs: 5000 }).value?.cleared;
  if (!feed.value || !health.alerts) return pending(feed, "dashboard");
  const { figures } = health;
  const spans = [...SPANS.keys()].map((words) => chip({ span: words }, words === span, words));
  const charts = [...queueCharts(feed.value.history, figures), ...resourceCharts(feed.value.history, figures)];
  return [
    verdict(health),
    figures && h("div.pair", nodeStates(figures), jobStates(figures)),
    h("header.between", h("h2", "Use over time"), h("nav.chips", { "aria-label": "Span" }, spans)),
    h("div.charts", { style: { "--across": across(charts.length) } }, charts),
    h(
      "div.pair",
      me && [latest("waiting jobs", "queued", me, figures), latest("failed jobs", "failed", me, figures)],
      services(health),
      storage(health),
    ),
    cleared?.length > 0 && card("Alerts that have cleared", h("ul.rows", cleared.slice(0, SHOWN).map(clearedRow))),
  ];
}

function verdict({ state, words, alerts, figures, outage }) {
  const heading = alerts.length && !outage ? `${words} ${alerts.length > 1 ? "need" : "needs"} attention` : words;
  return h(
    "section.card.verdict",
    { class: tone(state) },
    h("header", icon(state), h("div", h("h1", heading), figures && h("p", statusSummary(figures)))),
    alerts.length > 0 && h("ul.rows", { "aria-label": "Alerts" }, alerts.map(alertRow)),
  );
}

function statusSummary({ nodes, tasks_running, tasks_queued, longest_wait_s }) {
  const [all, working] = [sum(Object.values(nodes)), (nodes.available ?? 0) + (nodes.busy ?? 0)];
  if (!all) return "No node has joined yet.";
  const longest = longest_wait_s >= 1 ? `; the longest a job has waited for room is ${roughSpan(longest_wait_s)}` : "";
  const queue = tasks_queued ? `${count(tasks_queued)} queued${longest}` : "none queued";
  return `${count(working)} of ${plural(all, "node")} in service. ${plural(tasks_running, "task")} running, ${queue}.`;
}

function alertRow({ kind, about, severity, summary, since, nodes, jobs, count: total }) {
  const toJob = (id) => h("a", { key: id, href: link("jobs", id) }, `job ${id}`);
  const named = [...nodes.map(nodeLink), ...jobs.map(toJob)].slice(0, SHOWN);
  const links = kind === "partition" ? h("a", { href: link("topology") }, "topology") : named.length > 0 && several(named, total);
  return h(
    "li",
    { key: `${kind} ${about}` },
    icon(severity),
    h("span.grow", h("span.unseen", `${severity}: `), summary),
    h("span", links),
    h("span.faint.when", ago(since)),
  );
}

function nodeStates({ nodes }) {
  const advice = ["Start one with ", h("code", "volery serve agent"), "."];
  return stateCounts("Nodes", nodes, NODE_STATES) ?? card("Nodes", empty("No node has joined", advice));
}

function jobStates({ jobs }) {
  const advice = ["Try ", h("code", "volery run -- hostname"), "."];
  return stateCounts("Jobs", jobs, JOB_STATES) ?? card("Jobs", empty("No jobs yet", advice));
}

function stateCounts(title, counts, states) {
  const total = sum(Object.values(counts));
  const linkTo = (state) => link(title.toLowerCase(), "", { state });
  const heading = [title, h("a", { href: linkTo(null) }, `all ${count(total)}`)];
  return total ? card(heading, shares(counts, states), tally(counts, states, linkTo)) : null;
}

/** Returns how many charts to put in a row, so that the rows are about equally full. */
function across(charts) {
  return Math.ceil(charts / Math.ceil(charts / CHARTS_ACROSS));
}

function queueCharts({ at, tasks_running, tasks_queued }, figures) {
  const common = { at, write: compact, read: (value) => [count(Math.round(value)), ""] };
  return [
    chart({ ...common, title: "Tasks running", tone: "active", values: tasks_running, present: [figures?.tasks_running] }),
    chart({ ...common, title: "Tasks queued", tone: "idle", values: tasks_queued, present: [figures?.tasks_queued] }),
  ];
}

function resourceCharts({ at, used, total }, figures) {
  const names = new Set([...RESOURCES.keys(), ...Object.keys(total).sort()]);
  // Every node offers these two and few jobs ask for them, so their charts would mostly be flat.
  const matters = (name) => (["disk", "bandwidth"].includes(name) ? used : total)[name]?.some(Boolean);
  return [...names].filter(matters).map((name) => {
    const [title, write] = RESOURCES.get(name) ?? [name.replace(/^resource:/, ""), count];
    const read = (part, whole) => [percent(part, whole), `${write(part)} of ${write(whole)}`];
    const use = figures?.resources[name];
    const present = [use?.used, use?.total];
    return chart({ title, tone: "accent", at, values: used[name], ceiling: total[name], present, read, write });
  });
}

/** Lists the latest jobs in a state: everyone's for an admin, and otherwise the user's own. */
function latest(kind, state, me, figures) {
  const [title, user] = me.admin ? [sentence(kind), null] : [`Your ${kind}`, me.name];
  // Do not ask if there are none, since the scheduler would scan every job to find that out.
  if (figures?.jobs[state] === 0) return card(title, h("p.faint", "None."));
  const feed = watch("jobs", { user, states: [state], limit: SHOWN }, { name: state, everyMs: 3000 });
  const row = (job) =>
    h("li.stacked", { key: job.id }, h("div", jobLink(job), h("span.faint", job.user)), h("p.faint", job.reason));
  if (!feed.value) return card(title, pending(feed, "scheduler"));
  const { jobs, cursor } = feed.value;
  const more = cursor != null && h("a", { href: link("jobs", "", { state, user }) }, "more");
  return card([title, more], jobs.length ? h("ul.rows", jobs.map(row)) : h("p.faint", "None."));
}

function services({ leaders }) {
  const leader = ([name, who]) => [
    sentence(name),
    h("span.inline", icon(who ? "well" : "critical"), who ? `led by ${who}` : "has no leader"),
  ];
  return card("Services", facts(...Object.entries(leaders).map(leader)));
}

function storage({ stores }) {
  const store = ([name, use]) => [STORES[name] ?? name, meter(use.used, use.total, bytes)];
  return card("Storage", facts(...Object.entries(stores).sort().map(store)));
}

function clearedRow({ kind, about, summary, since, cleared_at }) {
  const when = `lasted ${roughSpan(cleared_at - since)}, cleared ${ago(cleared_at)}`;
  return h("li", { key: `${kind} ${about} ${since}` }, h("span.grow", summary), h("span.faint", when));
}
