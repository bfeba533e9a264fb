// Reads and builds addresses. The address holds all navigation state, so any view can be linked to.

import { drawNow } from "./live.js";

/** Parses the address: `#/jobs/12?task=3` is the view `jobs`, the subject `12`, and a query. */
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

/** Returns a link to the current view, with changes to its query. */
export function linkWith(changes) {
  const { view, subject, query } = here();
  return link(view, subject, { ...query, ...changes });
}

/** Changes the query without adding a step to the browser's history, as while typing. */
export function replaceQuery(changes) {
  history.replaceState(null, "", linkWith(changes));
  drawNow();
}

/** Parses a non-negative integer from the address, or returns null. */
export function parseInteger(text) {
  return /^\d{1,15}$/.test(text ?? "") ? Number(text) : null;
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
