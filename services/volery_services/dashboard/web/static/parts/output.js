// Shows the output of one task while it is written.

import { h } from "../core/dom.js";
import { count, sentence, sum } from "../core/format.js";
import { ask } from "../core/gateway.js";
import { isTransient, keep, redraw } from "../core/live.js";
import { linkWith, parseInteger, replaceQuery } from "../core/place.js";
import { Transcript, plainText } from "../core/transcript.js";
import { card } from "./blocks.js";
import { hasEnded } from "./states.js";

const WAIT_S = 3;
const [PAUSE_MS, REST_MS] = [10, 500];

export function output({ status, asked, attempts }, query) {
  const { id } = status;
  if (!attempts.length) {
    return card("Output", h("p.faint", hasEnded(status.state) ? "It never started." : "It shows here once the job starts."));
  }
  const isArray = sum(Object.values(status.tasks)) > 1;
  const usual = keep(`task of ${id}`, () => ({ task: defaultTask(status, attempts) })).task;
  const [task, attempt] = [parseInteger(query.task) ?? usual, parseInteger(query.attempt) || null];
  // An ended attempt is not followed, since the output of later attempts would push its own away.
  const follow = !attempts.some((past) => past.task === task && past.attempt === attempt && past.ended_at != null);
  const reader = keep(`output ${id} ${task} ${attempt}`, () => new Reader({ id, task, attempt, follow }));
  reader.catchUp(Math.max(0, ...attempts.filter((other) => other.task === task).map((own) => own.attempt)));
  const { lines, dropped } = reader.transcript;

  const line = (shown) =>
    h("div", { key: shown.number, class: shown.stream }, asked.ranks > 1 && shown.rank != null && h("span.rank", shown.rank), plainText(shown));
  const onscroll = ({ target }) => {
    const isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 8;
    if (isAtEnd !== reader.follows) redraw((reader.follows = isAtEnd));
  };
  const after = (pane) => {
    if (reader.follows && reader.shown !== (reader.shown = reader.pages)) pane.scrollTop = pane.scrollHeight;
  };
  const onchange = (event) => replaceQuery({ task: event.target.value, attempt: null });
  const picker = isArray && h("label.inline", "Task", h("input", { type: "number", min: 0, value: task, onchange }));
  const latest = attempt && h("a", { href: linkWith({ attempt: null }) }, "latest attempt");
  const props = { key: `${task} ${attempt}`, id: "output", tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output", onscroll, after };
  return card(
    ["Output", h("span.faint.grow", reader.statusSummary), latest, picker],
    dropped > 0 && h("p.faint", `The first ${count(dropped)} lines are left out. `, h("code", `volery logs ${id}`), " has them all."),
    h("div.transcript", lines.length ? h("div.output", props, lines.map(line)) : h("p.faint", reader.isDone ? "It wrote nothing." : "Nothing yet.")),
  );
}

/** Returns the properties of a link that shows this attempt's output. */
export function toOutput(task, attempt) {
  const onclick = () => document.querySelector(".transcript")?.scrollIntoView({ block: "nearest" });
  return { href: linkWith({ task, attempt }), onclick };
}

function defaultTask({ failures }, attempts) {
  const running = attempts.find((attempt) => attempt.ended_at == null);
  return (failures[0]?.first[0] ?? running ?? attempts.at(-1)).task;
}

/** Fetches a task's output. It pauses while the user has scrolled up or selected text. */
class Reader {
  transcript = new Transcript();
  follows = true;
  isDone = false;
  pages = 0;
  #error = null;
  #latestAttempt = 0;
  #stopping = new AbortController();

  constructor(request) {
    this.request = { ...request, wait_s: WAIT_S };
    this.#read();
  }

  get statusSummary() {
    if (this.#error) return sentence(this.#error.message);
    if (this.isDone) return null;
    return this.#isHeld ? "paused while you read" : "live";
  }

  /** Starts reading again when a task that had ended gets a new attempt. */
  catchUp(latestAttempt) {
    if (this.isDone && this.request.follow && latestAttempt > this.#latestAttempt) {
      this.request.attempt = this.#latestAttempt + 1;
      this.isDone = false;
      this.#read();
    }
    this.#latestAttempt = Math.max(this.#latestAttempt, latestAttempt);
  }

  stop() {
    this.#stopping.abort();
  }

  get #isHeld() {
    const selection = getSelection();
    const isSelecting = !selection.isCollapsed && document.getElementById("output")?.contains(selection.anchorNode);
    return !this.follows || isSelecting || document.hidden;
  }

  async #read() {
    const { signal } = this.#stopping;
    const rest = (ms) => new Promise((wake) => setTimeout(wake, ms));
    for (let cursor = null; !this.isDone && !signal.aborted; redraw()) {
      try {
        const page = await ask("logs", { ...this.request, cursor }, signal);
        while (this.#isHeld && !signal.aborted) await rest(REST_MS);
        page.chunks.forEach((chunk) => this.transcript.take(chunk));
        [cursor, this.#error, this.isDone] = [page.cursor, null, !page.cursor];
        this.pages += 1;
        await rest(PAUSE_MS);
      } catch (failure) {
        [this.#error, this.isDone] = [failure, !isTransient(failure)];
        await rest(REST_MS);
      }
    }
  }
}
