// Draws what surrounds every view: the navigation, the cluster's health, and any outage banner.

import { h } from "../core/dom.js";
import { clock, now, plural, sentence, setClock } from "../core/format.js";
import { logOut } from "../core/gateway.js";
import { keep, redraw, staleError, watch } from "../core/live.js";
import { link } from "../core/place.js";
import { icon, tone } from "./states.js";
import { themeButton } from "./theme.js";

const TABS = { overview: "Overview", topology: "Topology", jobs: "Jobs", nodes: "Nodes" };
const OUTAGES = {
  dashboard_away: ["The dashboard does not answer", "Check your connection, or your port-forward."],
  bus_away: ["The bus does not answer", "The dashboard runs, but cannot reach the cluster."],
  unavailable: ["The cluster's health is not known", "The bus answers, but no dashboard leads on it."],
  scheduler_away: ["No scheduler answers", "Nothing new starts until one does."],
};

/** Returns the overview without its history, and a summary of it as a `state` and some `words`. */
export function watchHealth() {
  const { value, error } = watch("overview", { span_s: 0 }, { name: "health" });
  const seen = keep("last seen", () => ({ at: null, value: null }));
  const cause = error?.code ?? (value && !value.figures && "scheduler_away");
  if (value && value !== seen.value) {
    setClock(value.at);
    Object.assign(seen, { value, at: value.figures ? now() : seen.at });
  }
  const outage = OUTAGES[cause];
  return { ...value, ...verdict(value, error, outage), outage, seenAt: seen.at };
}

function verdict(overview, error, outage) {
  if (outage) return { state: "critical", words: outage[0] };
  if (error || !overview) return { state: "unknown", words: error ? "Health unknown" : "Loading…" };
  const { alerts, figures } = overview;
  if (alerts.length) return { state: alerts[0].severity, words: plural(alerts.length, "alert") };
  if (figures.nodes.available || figures.nodes.busy) return { state: "well", words: "All is well" };
  return { state: "warning", words: "No node takes work" };
}

export function frame({ place, me, health }, content) {
  const tab = ([view, words]) =>
    h("a", { key: view, href: link(view), "aria-current": view === place.view && "page" }, words);
  const skip = () => document.querySelector("main").focus();
  const error = staleError();
  const notice = health.outage ? health : error && { outage: ["This view is out of date", `${sentence(error.message)}.`] };
  return [
    h("button.skip", { onclick: skip }, "Skip to the content"),
    h(
      "header.top",
      h("span.brand", h("img", { src: "icon.svg", alt: "" }), "Volery"),
      h("nav", { "aria-label": "Views" }, Object.entries(TABS).map(tab)),
      h("a.badge.health", { href: link("overview"), class: tone(health.state) }, icon(health.state), health.words),
      me && h("span.me", me.name, me.admin && h("span.faint", " (admin)")),
      themeButton(),
      h("button.quiet", { onclick: () => logOut().then(redraw) }, "Log out"),
    ),
    h("div", { role: "alert" }, notice && banner(notice)),
    h("main", { key: link(place.view, place.subject), tabindex: -1, class: notice && "stale" }, content),
  ];
}

function banner({ outage: [title, advice], seenAt }) {
  const age = seenAt && ` What you see is from ${clock(seenAt)}.`;
  return h("p.banner", icon("critical"), h("span", h("b", `${title}.`), ` ${advice}`, age, " Trying again."));
}
