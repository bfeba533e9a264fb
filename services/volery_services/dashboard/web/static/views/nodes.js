import { h } from "../core/dom.js";
import { bytes, count } from "../core/format.js";
import { watch } from "../core/live.js";
import { link } from "../core/place.js";
import { empty, meter, nodeLink, pager, pending, searchBox, stateChips, table } from "../parts/blocks.js";
import { NODE_STATES, badge } from "../parts/states.js";

const PAGE = 50;
const GPUS = ["GPUs", (node) => node.gpus > 0 && meter(node.gpus_used, node.gpus), "gauge wide-only"];
const COLUMNS = [
  ["Node", (node) => nodeLink(node.name), "lead"],
  ["State", (node) => badge(node.state), "state"],
  ["Why", (node) => h("span.clamp", { title: node.reason }, node.reason), "why"],
  ["CPUs", (node) => meter(node.cpus_used, node.cpus), "gauge cpus"],
  ["Memory", (node) => meter(node.memory_bytes_used, node.memory_bytes, bytes), "gauge wide-only"],
  GPUS,
  ["Ranks", (node) => count(node.ranks), "figure wide-only"],
];

export function nodes({ query, health }) {
  const state = NODE_STATES.find((known) => known === query.state);
  const [search, cursor] = [query.search?.trim() || null, query.cursor];
  const feed = watch("nodes", { search, states: state ? [state] : [], cursor, limit: PAGE });
  return [
    h("header.between", h("h1", "Nodes")),
    h(
      "div.filters",
      searchBox("Search by name, address or label", query.search),
      stateChips(NODE_STATES, state, search ? null : health.figures?.nodes),
    ),
    h("section.card.flush", list(feed, search || state || cursor)),
    pager(cursor, feed.value?.cursor, ["First", "Next"]),
  ];
}

function list(feed, isFiltered) {
  if (!feed.value) return pending(feed, "scheduler");
  const found = feed.value.nodes;
  const columns = COLUMNS.filter((column) => column !== GPUS || found.some((node) => node.gpus));
  if (found.length) return table("Nodes", columns, found, (node) => node.name);
  if (isFiltered) return empty("No node matches", h("a", { href: link("nodes") }, "Show all nodes"));
  return empty("No node has joined", "Start one with ", h("code", "volery serve agent"), ".");
}
