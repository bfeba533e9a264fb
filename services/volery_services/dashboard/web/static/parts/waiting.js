// Shows why a job waits: what each node lacks, which jobs go first, and when it should start.

import { h } from "../core/dom.js";
import { clock, count, now, plural, roughSpan, sentence, sum } from "../core/format.js";
import { watch } from "../core/live.js";
import { card, jobLink, nodeLink, several } from "./blocks.js";

const CAUSES_SHOWN = 8;

export function waiting({ id, state }) {
  const why = watch("why", { id }, { name: `why ${id}`, everyMs: 3000 }).value;
  if (!why?.expectation || why.is_blocked) return null;
  return card(
    state === "queued" ? "Why it waits" : "Why the rest wait",
    h("p", expectedStart(why)),
    why.nodes.length > 0 && [h("h3", "The nodes"), causes(why.nodes)],
    why.ahead.length > 0 && [h("h3", `${plural(why.jobs_ahead, "job")} ahead of it`), h("ul.rows", why.ahead.map(ahead))],
  );
}

function expectedStart({ expected_start: start, expectation, starts_on }) {
  if (start == null) return [h("b", "No start can be foreseen: "), `${expectation}.`];
  const when = start > now() + 1 ? `in ${roughSpan(start - now())}, at ${clock(start)}` : "any moment";
  return [h("b", `It should start ${when}`), starts_on?.length ? "." : `: ${expectation}.`];
}

function causes(groups) {
  const all = sum(groups.map((group) => group.count));
  const row = ({ cause, count: nodes, names }) =>
    h(
      "li.cause",
      { key: cause },
      h("b", count(nodes)),
      h("div.track", h("i", { style: { width: `${(100 * nodes) / all}%` } })),
      h("span.grow", sentence(cause), h("span.faint", ": ", several(names.map(nodeLink), nodes))),
    );
  return h("ul.rows", groups.slice(0, CAUSES_SHOWN).map(row));
}

function ahead(job) {
  const about = h("span.faint", `${job.user}, ${plural(job.waiting, "task")} waiting`);
  return h("li", { key: job.id }, h("span.grow", jobLink(job), " ", about), h("span.faint", job.cause));
}
