// Where the reader is. All of it is in the address, so any view can be shared as a link.

import { drawNow } from "./live.js";

/** `#/jobs/12?task=3` is the view `jobs`, the subject `12`, and a query. */
export function here() {
  const [, view, subject, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  return {
    view: view || "overview",
    subject: decoded(subject),
    query: Object.fromEntries(new URLSearchParams(query)),
  };
}

export function link(view, subject = "", query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const path = subject === "" ? view : `${view}/${encodeURIComponent(subject)}`;
  return `#/${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/** A link to this view, with changes to its query. */
export function varied(changes) {
  const { view, subject, query } = here();
  return link(view, subject, { ...query, ...changes });
}

/** Go there without a step in the browser's history, as while typing. */
export function adjust(changes) {
  history.replaceState(null, "", varied(changes));
  drawNow();
}

/** A whole number from the address, or null. */
export function whole(text) {
  return /^\d{1,15}$/.test(text ?? "") ? Number(text) : null;
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
