import { h } from "../core/dom.js";
import { bytes, count, now, plural, rate, sentence, span, sum } from "../core/format.js";
import { watch } from "../core/live.js";
import { link } from "../core/place.js";
import { nodeButtons } from "../parts/actions.js";
import { card, facts, jobLink, meter, pending, several, table } from "../parts/blocks.js";
import { badge, tone } from "../parts/states.js";

const WORK = [
  ["Job", ({ job, name }) => jobLink({ id: job, name }), "lead"],
  ["User", (work) => work.user, "short"],
  ["Ranks", (work) => count(work.ranks), "figure wide-only"],
  ["CPUs", (work) => count(work.cpus), "figure wide-only"],
  ["Here for", (work) => span(now() - work.since), "figure wide-only"],
];

export function node({ subject, me }) {
  const feed = watch("node", { node: subject }, { name: `node ${subject}` });
  const back = h("a.back", { href: link("nodes") }, "Nodes");
  if (!feed.value) return [back, pending(feed, "scheduler")];
  const { status, work } = feed.value;
  const running = work.length ? table("Running work", WORK, work, (own) => own.job) : h("p.faint", "Nothing runs here.");
  const others = status.ranks - sum(work.map((own) => own.ranks));
  return [
    back,
    h(
      "header.between",
      h("div.title", h("h1", h("bdi", status.name)), badge(status.state)),
      h("div.actions", nodeButtons(me, feed.value)),
    ),
    h(
      "div.split",
      h(
        "div",
        h("section.card.state", { class: tone(status.state) }, h("p.reason", sentence(status.reason))),
        card(["Load", h("span.faint", "as reserved by jobs")], h("div.load", load(status))),
        card("Running work", running, others > 0 && h("p.faint", `and ${plural(others, "rank")} of other jobs`)),
      ),
      h("aside", details(status)),
    ),
  ];
}

function load(status) {
  const usual = [["CPUs", "cpus"], ["Memory", "memory_bytes", bytes], ["GPUs", "gpus"], ["Disk", "disk_bytes", bytes], ["Bandwidth", "bandwidth", rate]];
  const named = Object.entries(status.resources);
  const all = [
    ...usual.map(([title, field, write]) => [title, status[`${field}_used`], status[field], write]),
    ...named.map(([name, total]) => [name, status.resources_used[name] ?? 0, total]),
  ];
  return all.filter(([, , total]) => total).map(([title, ...use]) => h("div", { key: title }, h("h3", title), meter(...use)));
}

function details({ host, address, labels, data, limited_by, isolation, sharing }) {
  const label = ([name, value]) =>
    h("a.chip", { key: name, href: link("nodes", "", { search: `${name}=${value}` }) }, `${name}=${value}`);
  return card(
    "Details",
    facts(
      ["Host", [h("p", host), h("a", { href: link("topology", "", { host }) }, "Show on the map")]],
      ["Address", address],
      ["Limited by", limited_by],
      ["Isolation", isolation],
      ["Users", sharing],
      ["Labels", h("div.chips", Object.entries(labels).map(label))],
      ["Data sets", data.length > 0 && several(data)],
    ),
  );
}
