// Sends requests to the dashboard, and keeps the session token.

const STORED = `volery-session ${location.pathname}`;
const TIMEOUT_MS = 15_000;

/** A failed request. `code` is an error code of the bus, or `dashboard_away` or `bus_away`. */
class RequestError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export const session = {
  /** Why the last session ended or the last login failed. It is null after a logout. */
  endReason: null,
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
  session.endReason = null;
  localStorage.setItem(STORED, admitted.session);
}

function end(endReason) {
  session.endReason = endReason;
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
      signal: AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), signal].filter(Boolean)),
    });
    reply = response.status === 403 ? refused(await response.text()) : await response.json();
  } catch {
    throw new RequestError("dashboard_away", "the dashboard does not answer");
  }
  if (!reply.error) return reply;
  const isOver = response.status === 401 && path.startsWith("api/") && token === session.token;
  if (isOver) end(reply.error.message);
  throw new RequestError(reply.error.code, reply.error.message);
}

function refused(message) {
  return { error: { code: "denied", message } };
}
