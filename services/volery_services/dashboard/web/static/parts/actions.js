// The buttons that change something. Each is offered only to those who may use it.

import { h, patch } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { ask } from "../core/gateway.js";
import { refresh } from "../core/live.js";
import { hasEnded } from "./states.js";

const TOAST_MS = 6000;
const dialog = document.getElementById("dialog");
const toast = document.getElementById("toast");
let toastTimer;

export function owns(me, job) {
  return Boolean(me && (me.admin || me.name === job.user));
}

export function jobButtons(me, { status, can_retry }) {
  const { id } = status;
  const cancel = () =>
    confirmed({
      question: `Cancel job ${id}?`,
      advice: "Its running tasks are stopped, and no more start.",
      yes: "Cancel the job",
      no: "Keep it",
      send: () => ask("cancel", { id }),
      done: `Job ${id} is being cancelled.`,
    });
  const retry = () => act(ask("retry", { id }), `Job ${id} runs again.`);
  return (
    owns(me, status) && [
      can_retry && h("button", { key: "retry", onclick: retry }, "Retry"),
      !hasEnded(status.state) && h("button.danger", { onclick: cancel }, "Cancel job"),
    ]
  );
}

export function nodeButtons(me, { status: { name: node }, is_held }) {
  const field = (label, name, placeholder) =>
    h("label", label, h("input", { name, placeholder, maxlength: 200, autocomplete: "off" }));
  const drain = () =>
    confirmed({
      question: `Drain node ${node}?`,
      advice: "It gets no new work until it is resumed.",
      fields: [
        field("Reason", "reason", "optional"),
        field("Evict what still runs after", "deadline", "never, or such as 10m"),
      ],
      yes: "Drain the node",
      no: "Leave it",
      send: (given) => ask("drain", { node, ...given }),
      done: `Node ${node} is draining.`,
    });
  const resume = () => act(ask("resume", { node }), `Node ${node} is resumed.`);
  return me?.admin && h("button", { onclick: is_held ? resume : drain }, is_held ? "Resume" : "Drain");
}

function act(request, done) {
  request.then(() => say(done), (failure) => say(errorText(failure)));
}

function errorText({ code, message }) {
  const isUnsure = code === "unavailable" || code === "dashboard_away";
  return `${sentence(message)}.${isUnsure ? " It may or may not have been done." : ""}`;
}

function say(words) {
  patch(toast, h("p", words));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(toast, []), TOAST_MS);
  refresh();
}

function confirmed({ question, advice, fields, yes, no, send, done }) {
  async function onsubmit(event) {
    event.preventDefault();
    const given = [...new FormData(event.target)].filter(([, value]) => value.trim());
    try {
      await send(Object.fromEntries(given));
    } catch (failure) {
      return show(errorText(failure));
    }
    dialog.close();
    say(done);
  }
  const buttons = h(
    "div.actions",
    h("button", { type: "button", onclick: () => dialog.close() }, no),
    h("button.primary", yes),
  );
  const show = (problem) => {
    const heading = [h("h2", { id: "question" }, question), h("p.faint", advice)];
    patch(dialog, h("form", { onsubmit }, heading, fields, h("p.problem", { role: "alert" }, problem), buttons));
  };
  patch(dialog, []);
  show(null);
  dialog.showModal();
}
