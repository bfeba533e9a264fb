// Charts one quantity over time. The pointer or the arrow keys show its value at any moment.

import { h } from "../core/dom.js";
import { clock } from "../core/format.js";
import { keep, redraw } from "../core/live.js";

const [WIDTH, HEIGHT] = [1000, 100];

/**
 * `values` and the optional `ceiling` are the series at the times `at`. `present` is both values now.
 * `read` turns a value and its ceiling into a figure and a remark, and `write` labels the scale.
 */
export function chart({ title, tone, at, values, ceiling = [], present, read, write }) {
  const cursor = keep(`chart ${title}`, () => ({ at: null }));
  const [first, last] = [at[0], at.at(-1)];
  const most = Math.max(0, ...ceiling) || roundUp(Math.max(1, ...values));
  const x = (time) => (WIDTH * (time - first)) / (last - first || 1);
  const points = (column) => at.map((time, n) => column[n] == null ? null : [x(time), HEIGHT * (1 - column[n] / most)]);
  const index = cursor.at == null ? -1 : nearest(at, cursor.at);
  const [value, limit] = index < 0 ? present : [values[index], ceiling[index]];
  const [figure, remark] = value == null ? ["–", "not known"] : read(value, limit);

  const move = (time) => redraw((cursor.at = time));
  const onpointermove = ({ clientX, currentTarget }) => {
    const box = currentTarget.getBoundingClientRect();
    move(first + ((clientX - box.left) / box.width) * (last - first));
  };
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) move(at[(index < 0 ? at.length : index) + step] ?? cursor.at);
  };
  const leave = () => move(null);
  const seconds = last - first < 600;
  const stretches = runs(points(values));
  return h(
    "figure.card.chart",
    { key: title, class: tone },
    h("figcaption", h("h3", title), h("b", figure), h("span.faint", remark, index >= 0 && ` at ${clock(at[index])}`)),
    h(
      "div.plot",
      { tabindex: 0, role: "img", "aria-label": `${title}: ${figure}, ${remark}`, onpointermove, onkeydown, onpointerleave: leave, onblur: leave },
      h("span.scale", write(most)),
      h(
        "svg",
        { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" },
        h("path.rule", { d: `M0 0H${WIDTH}M0 ${HEIGHT / 2}H${WIDTH}M0 ${HEIGHT}H${WIDTH}` }),
        h("path.area", { d: stretches.map((run) => `M${run[0][0]} ${HEIGHT}L${run.join(" ")}V${HEIGHT}z`).join("") }),
        h("path.ceiling", { d: line(runs(points(ceiling))) }),
        h("path.line", { d: line(stretches) }),
        index >= 0 && h("path.cursor", { d: `M${x(at[index])} 0V${HEIGHT}` }),
      ),
    ),
    h("div.times", h("span", at.length > 1 ? clock(first, { seconds }) : "no history yet"), h("span", "now")),
  );
}

/** Splits the points at each null into unbroken runs. */
function runs(points) {
  const found = [[]];
  for (const point of points) {
    if (point) found.at(-1).push(point.map((part) => part.toFixed(1)));
    else found.push([]);
  }
  return found.filter((run) => run.length);
}

function line(stretches) {
  return stretches.map((run) => `M${run.join(" ")}`).join("");
}

function nearest(times, time) {
  const distances = times.map((other) => Math.abs(other - time));
  return distances.indexOf(Math.min(...distances));
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 5, 10].map((step) => step * power).find((round) => round >= value);
}
