// The view of one job. The reason why it waits or has failed comes first.

import { h } from "../core/dom.js";
import { byName, bytes, clock, count, now, percent, plural, rtt, runTime, sentence, span, sum } from "../core/format.js";
import { watch } from "../core/live.js";
import { link, parseInteger } from "../core/place.js";
import { jobButtons, owns } from "../parts/actions.js";
import { card, empty, facts, jobLink, jobName, pending, several } from "../parts/blocks.js";
import { output, toOutput } from "../parts/output.js";
import { BY_PROGRESS, badge, hasEnded, icon, shares, tally, tone } from "../parts/states.js";
import { timeline } from "../parts/timeline.js";
import { waiting } from "../parts/waiting.js";

const RELATIONS = {
  after: "on completion",
  after_any: "on any end",
  after_failure: "on failure",
  after_each: "task by task",
};
const HOSTS_SHOWN = 12;

export function job({ subject, query, me }) {
  const id = parseInteger(subject);
  if (!id) return empty("There is no such job", "A job's id is a number.");
  const feed = watch("describe", { id }, { name: `job ${id}` });
  const back = h("a.back", { href: link("jobs") }, "Jobs");
  if (!feed.value) return [back, pending(feed, "scheduler")];
  const described = feed.value;
  const { status } = described;
  const waitsForRoom = status.tasks.queued > 0 && !hasEnded(status.state);
  const mayRead = owns(me, status);
  const history = [described.attempts.length > 0 && timeline(described, mayRead), mayRead && output(described, query)];
  return [
    back,
    h(
      "header.between",
      h("div.title", h("h1", jobName(status)), badge(status.state)),
      h("div.actions", jobButtons(me, described)),
    ),
    h(
      "div.split",
      h(
        "div",
        statusSummary(status),
        status.failures.length > 0 && failures(status, mayRead),
        waitsForRoom && mayRead && waiting(status),
        status.state === "failed" ? history.toReversed() : history,
      ),
      h("aside", details(described), dependencies(described)),
    ),
  ];
}

function statusSummary({ state, reason, tasks, speedup, efficiency }) {
  const all = sum(Object.values(tasks));
  return h(
    "section.card.state",
    { class: tone(state) },
    h("p.reason", sentence(reason)),
    all > 1 && [shares(tasks, BY_PROGRESS), tally(tasks, BY_PROGRESS)],
    speedup != null &&
      h("p", "Speed-up ", h("b", `${count(Number(speedup.toPrecision(3)))}×`), ", at an efficiency of ", h("b", percent(efficiency, 1)), "."),
  );
}

function failures(status, mayRead) {
  const example = ({ task, entry }) => [
    mayRead ? h("a", { key: task, ...toOutput(task, null) }, `task ${task}`) : `task ${task}`,
    entry && [" ", h("code", entry)],
  ];
  const row = ({ reason, count: tasks, first }) =>
    h(
      "li.stacked",
      { key: reason },
      h("div", h("span.inline", icon("failed"), h("b", plural(tasks, "task")), reason)),
      h("p.faint", several(first.map(example), tasks)),
    );
  return card("What failed", h("ul.rows", status.failures.map(row)));
}

function details({ status, asked, command, hosts }) {
  const { submitted_at, started_at, ended_at, diameter_us } = status;
  const each = [plural(asked.cpus, "CPU"), asked.memory_bytes && bytes(asked.memory_bytes), asked.gpus && plural(asked.gpus, "GPU")];
  const onMap = h("a", { href: link("topology", "", { job: status.id }) }, "Show on the map");
  return card(
    "Details",
    facts(
      ["User", h("a", { href: link("jobs", "", { user: status.user }) }, status.user)],
      [asked.one_per_host ? "Nodes" : "Ranks", asked.ranks > 1 && count(asked.ranks)],
      [asked.ranks > 1 ? "Each takes" : "Takes", each.filter(Boolean).join(", ")],
      ["Image", status.image ?? null],
      ["Priority", asked.priority || null],
      ["Time limit", asked.time_s && span(asked.time_s)],
      ["Submitted", clock(submitted_at)],
      ["Waited", span((started_at ?? ended_at ?? now()) - submitted_at)],
      ["Ran for", started_at && span(runTime(status))],
      ["Exit code", status.exit_code],
      ["Hosts", hosts.length > 0 && [h("p", several(hosts.toSorted(byName).slice(0, HOSTS_SHOWN), hosts.length)), onMap]],
      ["Diameter", diameter_us > 0 && `${rtt(diameter_us)}, ${status.measured_at ? "measured" : "estimated"}`],
    ),
    command && h("pre.command", { tabindex: 0, "aria-label": "Command" }, command.map(quoted).join(" ")),
  );
}

function quoted(word) {
  return /^[\w%+,./:=@{}()-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

function dependencies({ parents, parent_count, children, child_count }) {
  const row = (other) =>
    h(
      "li",
      { key: other.id },
      h("span", { title: other.state }, icon(other.state), h("span.unseen", other.state)),
      h("span.grow", jobLink(other)),
      h("span.faint.when", RELATIONS[other.relation]),
    );
  const part = (title, shown, total) =>
    total > 0 &&
    card(title, h("ul.rows", shown.map(row)), total > shown.length && h("p.faint", `and ${count(total - shown.length)} more`));
  return [part("Depends on", parents, parent_count), part("Needed by", children, child_count)];
}
