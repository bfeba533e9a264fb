// Requests to the dashboard, and the session that they are made in.

const STORED = `volery-session ${location.pathname}`;
const PATIENCE_MS = 15_000;

/** `code` is one of the bus's, or `dashboard_away` or `bus_away`. */
class Refusal extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export const session = {
  /** Why the last one ended, unless that was asked for. */
  farewell: null,
  get token() {
    return localStorage.getItem(STORED);
  },
};

export async function logIn(user, password) {
  begin(await post("login", { user, password }));
}

export async function redeem(ticket) {
  begin(await post("redeem", { ticket }));
}

export async function logOut() {
  await post("logout", {}).catch(() => {});
  end(null);
}

export function ask(verb, request = {}, signal = undefined) {
  return post(`api/${verb}`, request, signal);
}

function begin(admitted) {
  session.farewell = null;
  localStorage.setItem(STORED, admitted.session);
}

function end(farewell) {
  session.farewell = farewell;
  localStorage.removeItem(STORED);
}

async function post(path, body, signal) {
  const token = session.token;
  let response, reply;
  try {
    response = await fetch(path, {
      method: "POST",
      headers: { "content-type": "application/json", "volery-session": token ?? "" },
      body: JSON.stringify(body),
      signal: AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), signal].filter(Boolean)),
    });
    reply = response.status === 403 ? refused(await response.text()) : await response.json();
  } catch {
    throw new Refusal("dashboard_away", "the dashboard does not answer");
  }
  if (!reply.error) return reply;
  const isOver = response.status === 401 && path.startsWith("api/") && token === session.token;
  if (isOver) end(reply.error.message);
  throw new Refusal(reply.error.code, reply.error.message);
}

function refused(message) {
  return { error: { code: "denied", message } };
}
