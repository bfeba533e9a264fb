// What both examples need in order to talk to Volery with the stock NATS client.
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "@nats-io/transport-node";

const RETRY_FOR_MS = 120_000;
const FINAL = /^(invalid|too_large|denied|not_found|conflict|expired|damaged|internal): /;

function readCredential(file) {
  const text = readFileSync(file, "utf8").trim();
  try {
    const credential = JSON.parse(text);
    if (credential.url && credential.user && credential.password) return credential;
  } catch {
    // The parser's message would quote the password.
  }
  throw new Error(`${file} is not JSON with a url, a user and a password`);
}

export async function connectAs(file) {
  const { url, user, password, ca } = readCredential(file);
  const bus = await connect({
    servers: url.split(","),
    user,
    pass: password,
    // With `tls` set, the client sends no password to a server that offers clear text.
    tls: ca ? { ca } : url.startsWith("tls:") ? {} : undefined,
    inboxPrefix: `_INBOX_${user}`, // With the default inbox, no reply would be let through.
    maxReconnectAttempts: -1,
  });
  return { bus, api: `volery.api.${user}` };
}

// Silence, a lost connection, `unavailable` and `rate_limited` all pass, so they are tried again.
export async function retrying(send) {
  for (const giveUpAt = Date.now() + RETRY_FOR_MS; ; await sleep(200)) {
    try {
      return await send();
    } catch (error) {
      const isFinal = FINAL.test(error.message) || error.name === "ClosedConnectionError";
      if (isFinal || Date.now() > giveUpAt) throw error;
    }
  }
}

export function ask(bus, subject, request) {
  return retrying(async () => {
    const reply = (await bus.request(subject, JSON.stringify(request), { timeout: 3000 })).json();
    if (reply.error) throw new Error(`${reply.error.code}: ${reply.error.message}`);
    return reply;
  });
}
