// The tree above the heat map. A fork is as high as the round trip across it, on a log scale.

import { h } from "../core/dom.js";
import { rtt } from "../core/format.js";

const LEAST_RISE = 0.35;
const ROOM_FOR_LABEL = 1 / 8;

/** Draws the tree. `linkTo` returns the link that zooms in on a range of bands. */
export function dendrogram({ bands, forks }, linkTo) {
  const root = grow(forks, 0, bands.length - 1);
  const y = (fork) => 100 - (88 * fork.height) / (root.height || 1);
  const all = [...walk(root)];
  const lines = (fork) =>
    `M${fork.parts[0].x} ${y(fork)}H${fork.parts.at(-1).x}` +
    fork.parts.map((part) => `M${part.x} ${y(fork)}V${y(part)}`).join("");
  const label = (fork) => {
    const style = { left: `${(100 * fork.x) / bands.length}%`, top: `${y(fork)}%` };
    const props = { key: `${fork.first} ${fork.last}`, href: linkTo(fork.first, fork.last), style };
    return h("a", { ...props, title: "Zoom in on this branch" }, fork.rttUs == null ? "no path" : rtt(fork.rttUs));
  };
  const isWide = (fork) => fork.last - fork.first + 1 >= bands.length * ROOM_FOR_LABEL;
  const path = (look, chosen) => h("path", { key: look, class: look, d: chosen.map(lines).join("") });
  return h(
    "div.dendrogram",
    h(
      "svg",
      { viewBox: `0 0 ${bands.length} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
      path("joined", all.filter((fork) => fork.rttUs != null)),
      path("parted", all.filter((fork) => fork.rttUs == null)),
    ),
    all.filter(isWide).map(label),
  );
}

/** Builds the subtree over these bands, split at the forks that are nearest to the root. */
function grow(forks, first, last) {
  if (first >= last) return { x: first + 0.5, height: 0, parts: [] };
  const depth = Math.min(...forks.slice(first, last).map((fork) => fork.depth));
  const ends = [];
  for (let band = first; band < last; band++) if (forks[band].depth === depth) ends.push(band);
  const parts = [...ends, last].map((end, number) => grow(forks, number ? ends[number - 1] + 1 : first, end));
  const rttUs = forks[ends[0]].rtt_us;
  const tallest = Math.max(...parts.map((part) => part.height));
  const height = rttUs == null ? tallest + 1 : Math.max(Math.log10(rttUs / 10), tallest + LEAST_RISE);
  return { first, last, rttUs, height, parts, x: (parts[0].x + parts.at(-1).x) / 2 };
}

function* walk(branch) {
  if (branch.parts.length) yield branch;
  for (const part of branch.parts) yield* walk(part);
}
