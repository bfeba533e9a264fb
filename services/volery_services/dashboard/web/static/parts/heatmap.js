// Draws the heat map with its labels, and handles moving and zooming in it.

import { h } from "../core/dom.js";
import { rtt } from "../core/format.js";
import { redraw } from "../core/live.js";
import { linkWith } from "../core/place.js";
import { cellAt, cells, everyCell, square, stepOf } from "./cells.js";
import { dendrogram } from "./dendrogram.js";

export const WHOLE_MAP = { top: null, bottom: null, left: null, right: null };
const LABELS = 24;
const FIGURES_UP_TO = 10;
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export function nameOf(band) {
  return band.hosts > 1 ? `${band.first} … ${band.last}` : band.first;
}

export function heatmap(map, cursor, hasHighlight) {
  const { rows, columns } = map;
  const [high, wide] = [rows.bands.length, columns.bands.length];
  const branch = (first, last) => {
    const [from, to] = [columns.bands[first].first, columns.bands[last].last];
    return linkWith({ top: from, bottom: to, left: from, right: to });
  };
  const pointed = cursor.cell && cellAt(map, ...cursor.cell);
  return h(
    "div.heatmap",
    { style: { "--rows": high, "--columns": wide } },
    dendrogram(columns, branch),
    clusterStrip(columns.bands, branch),
    labels("rows", rows.bands),
    h(
      "div.grid",
      { tabindex: 0, role: "application", "aria-label": "Round trips between hosts", ...controls(map, cursor) },
      h(
        "svg.cells",
        { viewBox: `0 0 ${wide} ${high}`, preserveAspectRatio: "none", class: wide > LABELS && "fine" },
        cells(map),
        wide <= LABELS && h("path.seams", { d: seams(high, wide) }),
        hasHighlight && highlight(map),
        pointed && h("path.pointed", { d: square(pointed) }),
      ),
      Math.max(high, wide) <= FIGURES_UP_TO && h("div.figures", everyCell(map).map((cell) => figure(cell, hasHighlight))),
    ),
    labels("columns", columns.bands),
  );
}

function controls(map, cursor) {
  const [high, wide] = [map.rows.bands.length, map.columns.bands.length];
  const move = (cell) => String(cell) !== String(cursor.cell) && redraw((cursor.cell = cell));
  const point = ({ clientX, clientY, currentTarget }) => {
    const { top, left, height, width } = currentTarget.getBoundingClientRect();
    move([Math.floor(((clientY - top) / height) * high), Math.floor(((clientX - left) / width) * wide)]);
  };
  const zoomIn = () => {
    const { row, column } = (cursor.cell && cellAt(map, ...cursor.cell)) ?? {};
    if (row?.hosts > 1 || column?.hosts > 1) {
      location.hash = linkWith({ top: row.first, bottom: row.last, left: column.first, right: column.last });
    }
  };
  const onkeydown = (event) => {
    const within = (value, size) => Math.min(Math.max(value, 0), size - 1);
    const [[y, x], [down, right] = []] = [cursor.cell ?? [0, 0], MOVES[event.key]];
    if (event.key === "Enter") zoomIn();
    else if (event.key === "Escape") location.hash = linkWith(WHOLE_MAP);
    else if (down != null) move([within(y + down, high), within(x + right, wide)]);
    else return;
    event.preventDefault();
  };
  return { onkeydown, onpointermove: point, onclick: (event) => zoomIn(point(event)) };
}

function seams(high, wide) {
  const lines = (length, line) => Array.from({ length: length - 1 }, (_, n) => line(n + 1)).join("");
  return lines(high, (y) => `M0 ${y}h${wide}`) + lines(wide, (x) => `M${x} 0v${high}`);
}

const isMarked = ({ row, column }) => row.marked > 0 && column.marked > 0;

/** Outlines the marked cells, and dims all others. */
function highlight(map) {
  const [down, across] = [map.rows, map.columns].map(({ bands }) => stretches(bands, (band) => band.marked > 0).filter(({ value }) => value));
  const box = (row, column) => `M${column.first} ${row.first}h${column.length}v${row.length}h${-column.length}z`;
  const lit = down.flatMap((row) => across.map((column) => box(row, column))).join("");
  const everything = `M0 0h${map.columns.bands.length}v${map.rows.bands.length}H0z`;
  return [h("path.veil", { d: everything + lit }), h("path.outline", { d: lit })];
}

function figure(cell, hasHighlight) {
  const isShown = cell.pairs > 0 && cell.rttUs != null;
  const look = isShown && (hasHighlight && !isMarked(cell) ? "veiled" : `step-${stepOf(cell.rttUs)}`);
  return h("span", { class: look }, isShown && `${cell.estimated ? "~" : ""}${rtt(cell.rttUs)}`);
}

function clusterStrip(bands, linkTo) {
  const part = ({ value: name, first, length }) => {
    const style = { "grid-column": `${first + 1} / span ${length}` };
    const props = { key: name, href: linkTo(first, first + length - 1), title: `Zoom in on cluster ${name}`, style };
    return name && length >= bands.length / 20 && h("a", props, name);
  };
  return h("div.clusters", stretches(bands, (band) => band.cluster).map(part));
}

function labels(side, bands) {
  const every = Math.ceil(bands.length / LABELS);
  const isCrowded = bands.length * Math.max(...bands.map((band) => band.first.length)) > 40;
  const label = (band, number) =>
    h("li", { class: band.marked > 0 && "marked", title: nameOf(band) }, number % every === 0 && h("bdi", band.first));
  return h("ul.labels", { class: `${side} ${isCrowded ? "upright" : ""}`, "aria-label": `The hosts of the ${side}` }, bands.map(label));
}

/** Returns the runs of adjacent bands that have the same value. */
function stretches(bands, valueOf) {
  const found = [];
  bands.map(valueOf).forEach((value, first) => {
    if (found.length && found.at(-1).value === value) found.at(-1).length += 1;
    else found.push({ value, first, length: 1 });
  });
  return found;
}
