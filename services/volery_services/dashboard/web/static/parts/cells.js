// Draws the heat map's cells. The colour shows the distance, and a pattern shows its source.

import { h } from "../core/dom.js";
import { rtt } from "../core/format.js";

/** The colour scale is the same in every view, so that noise never looks like structure. */
const STEPS_US = [100, 200, 500, 1e3, 2e3, 5e3, 2e4, 1e5];
const LABELLED_US = [100, 1e3, 5e3, 1e5];
const drawn = new WeakMap();

export function cellAt(map, y, x) {
  const [row, column] = [map.rows.bands[y], map.columns.bands[x]];
  if (!row || !column) return null;
  const at = y * map.columns.bands.length + x;
  const [pairs, measured, unreachable, unknown] = [map.pairs, map.measured, map.unreachable, map.unknown].map((all) => all[at]);
  const estimated = pairs - measured - unreachable - unknown;
  return { y, x, row, column, rttUs: map.rtt_us[at], pairs, measured, estimated, unreachable, unknown };
}

export function everyCell(map) {
  return map.rows.bands.flatMap((_, y) => map.columns.bands.map((_, x) => cellAt(map, y, x)));
}

export function stepOf(rttUs) {
  return STEPS_US.filter((limit) => rttUs >= limit).length;
}

export function square({ x, y }) {
  return `M${x} ${y}h1v1h-1z`;
}

/** Returns the cells as SVG, with one path for all the cells that have the same style. */
export function cells(map) {
  if (!drawn.has(map)) drawn.set(map, paths(everyCell(map), map.columns.bands.length));
  return drawn.get(map);
}

function paths(all, across) {
  const looks = new Map();
  const add = (look, d) => looks.set(look, (looks.get(look) ?? "") + d);
  const hatches = across > 24 ? 1 : across > 10 ? 2 : 4;
  for (const cell of all) {
    const { x, y, pairs, rttUs } = cell;
    if (!pairs) add("fill own", square(cell));
    else if (rttUs != null) add(`fill step-${stepOf(rttUs)}`, square(cell));
    else if (cell.unreachable) add("fill cut", square(cell));
    else add("mark unknown", `M${x + 0.5} ${y + 0.5}h.001`);
    if (cell.unreachable) add(rttUs == null ? "mark unreachable" : "mark partly-cut", `M${x + 0.3} ${y + 0.3}l.4 .4m0-.4l-.4 .4`);
    else if (cell.estimated) add("mark estimated", hatched(x, y, hatches));
  }
  return [...looks.keys()].sort().map((look) => h("path", { key: look, class: look, d: looks.get(look) }));
}

function hatched(x, y, lines) {
  let d = `M${x} ${y + 1}l1-1`;
  for (let line = 1; line < lines; line++) {
    const part = line / lines;
    d += `M${x} ${y + part}l${part} ${-part}M${x + 1 - part} ${y + 1}l${part} ${-part}`;
  }
  return d;
}

export function legend() {
  const sample = (source, rttUs) => {
    const cell = { x: 0, y: 0, pairs: 1, rttUs, [source]: 1 };
    return h("li", h("svg.cells", { viewBox: "0 0 1 1", "aria-hidden": "true" }, paths([cell], 16)), source);
  };
  const step = (limit, number) =>
    h("i", { class: `step-${number}` }, LABELLED_US.includes(limit) && h("span", rtt(limit)));
  return [
    h("div.ramp", { role: "img", "aria-label": "The stronger the colour, the closer" }, [...STEPS_US, Infinity].map(step)),
    h("ul.sources", sample("measured", 300), sample("estimated", 300), sample("unreachable"), sample("unknown")),
  ];
}
