// The view of the round trips between hosts, on which a job's hosts can be highlighted.

import { h } from "../core/dom.js";
import { ago, count, plural, rtt, sum } from "../core/format.js";
import { keep, watch } from "../core/live.js";
import { link, linkWith, parseInteger } from "../core/place.js";
import { card, empty, facts, jobLink, jobName, pending, searchBox } from "../parts/blocks.js";
import { cellAt, legend } from "../parts/cells.js";
import { WHOLE_MAP, heatmap, nameOf } from "../parts/heatmap.js";
import { icon } from "../parts/states.js";

const JOBS_SHOWN = 6;

export function topology({ query }) {
  const id = parseInteger(query.job);
  const chosen = id ? watch("describe", { id }, { name: `job ${id}`, everyMs: 2000 }) : null;
  const marked = chosen?.value?.hosts.toSorted() ?? (query.host ? [query.host] : []);
  const between = (first, last) => (first && last ? [first, last] : null);
  const [rows, columns] = [between(query.top, query.bottom), between(query.left, query.right)];
  const feed = watch("heatmap", { rows, columns, marked }, { everyMs: 2000 });
  const cursor = keep(`cursor ${rows} ${columns}`, () => ({ cell: null }));
  const chooser = jobChooser(query, chosen);
  const map = feed.value;
  const summary = map?.hosts > 0 && `${plural(map.hosts, "host")} in ${plural(map.clusters, "cluster")}, mapped ${ago(map.taken_at)}`;
  const heading = h("header.between", h("h1", "Topology"), h("span.faint", summary));
  if (!map) return [heading, h("section.card", pending(feed, "topology"))];
  if (map.hosts < 2) {
    const advice = "Round trips show here once there are two hosts. Nodes on one machine are one host.";
    return [heading, h("section.card", empty(map.hosts ? "There is only one host" : "No host has reported yet", advice))];
  }
  const zoomOut = (rows || columns) && h("a.button", { href: linkWith(WHOLE_MAP) }, "Show all hosts");
  return [
    heading,
    h(
      "div.split",
      h("div", card(["Round trips", h("span.faint.grow", extent(map)), zoomOut], heatmap(map, cursor, marked.length > 0))),
      h("aside", chooser, card("Reading the map", legend(), h("div.readout", { "aria-live": "polite" }, readout(map, cursor.cell)))),
    ),
  ];
}

function extent({ hosts, rows, columns }) {
  const [high, wide] = [rows, columns].map((axis) => sum(axis.bands.map((band) => band.hosts)));
  const part = high < hosts || wide < hosts ? `${count(high)} by ${plural(wide, "host")}` : "ordered by cluster";
  return high > rows.bands.length || wide > columns.bands.length ? `${part}; choose a cell to zoom in` : part;
}

function readout(map, place) {
  const cell = place && cellAt(map, ...place);
  if (!cell) return h("p.faint", "Point at a cell, or walk the map with the arrow keys. Enter zooms in, and Escape out.");
  const { row, column, pairs, rttUs } = cell;
  const title = h("p", h("b", nameOf(row)), " to ", h("b", nameOf(column)));
  if (!pairs) return [title, h("p.faint", "The same host.")];
  const sources = ["measured", "estimated", "unreachable", "unknown"].filter((source) => cell[source]);
  if (pairs === 1) return [title, facts(["Round trip", rttUs != null && rtt(rttUs)], ["Source", sources[0]])];
  const share = (source) => [source, `${count(cell[source])} of ${count(pairs)}`];
  return [title, facts(["mean", rttUs != null && rtt(rttUs)], ...sources.map(share))];
}

function jobChooser(query, chosen) {
  const search = query.search?.trim() || null;
  const request = { search, states: search ? [] : ["running"], limit: JOBS_SHOWN };
  const found = watch("jobs", request, { name: "choices", everyMs: 3000 }).value?.jobs;
  const row = ({ id, name, state }) => {
    const isChosen = id === parseInteger(query.job);
    const props = { href: linkWith({ job: isChosen ? null : id, host: null }), "aria-current": isChosen && "true" };
    return h("li", { key: id }, h("a.choice", props, icon(state), jobName({ id, name })));
  };
  const clear = (chosen || query.host) && h("a", { href: linkWith({ job: null, host: null }) }, "clear");
  return card(
    ["Light up a job", clear],
    searchBox("Search jobs", query.search),
    found?.length === 0 ? h("p.faint", search ? "No job matches." : "No job is running.") : h("ul.choices", found?.map(row)),
    chosen && h("p.lit", placement(chosen)),
    !chosen && query.host && h("p.lit", "Host ", h("a", { href: link("nodes", "", { search: query.host }) }, query.host)),
  );
}

function placement({ value, error }) {
  if (!value) return error?.message;
  const { status, hosts } = value;
  if (!hosts.length) return [jobLink(status), " has no host yet."];
  const width = status.diameter_us > 0 && `, within ${rtt(status.diameter_us)} when it was placed`;
  return [jobLink(status), ` ${status.state === "running" ? "runs" : "ran"} on ${plural(hosts.length, "host")}`, width, "."];
}
