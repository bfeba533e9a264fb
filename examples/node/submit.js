// Submit a job and follow it with the stock NATS client alone.
//
//   npm install
//   node submit.js ~/.local/share/volery/client.json echo hello

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, TimeoutError } from "@nats-io/transport-node";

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

async function ask(bus, subject, request) {
  for (let tries = 0; tries < 20; tries++) {
    try {
      const reply = (await bus.request(subject, JSON.stringify(request), { timeout: 2000 })).json();
      if (!reply.error) return reply;
      const { code, message } = reply.error;
      if (code !== "unavailable" && code !== "rate_limited") throw new Error(message);
      await sleep(1000);
    } catch (error) {
      // A scheduler may be taking over. The key makes a second submit safe.
      if (!(error instanceof TimeoutError)) throw error;
    }
  }
  throw new Error(`nobody answered ${subject}`);
}

async function run(bus, api, command) {
  const { id } = await ask(bus, `${api}.submit`, { command, key: randomUUID() });
  for (let page = { cursor: { task: 0 } }; page.cursor; ) {
    page = await ask(bus, `${api}.logs`, { id, follow: true, wait_s: 1, cursor: page.cursor });
    for (const { stream, data } of page.chunks) process[stream].write(Buffer.from(data, "base64"));
  }
  const { state, reason } = await ask(bus, `${api}.status`, { id });
  if (state !== "completed") throw new Error(`job ${id} ${state}: ${reason}`);
}

try {
  const [file, ...command] = process.argv.slice(2);
  if (!command.length) throw new Error("usage: node submit.js CREDENTIAL COMMAND...");
  const { url, user, password, ca } = readCredential(file);
  const bus = await connect({
    servers: url.split(","),
    user,
    pass: password,
    // With `tls` set, the client sends no password to a server that offers clear text.
    tls: ca ? { ca } : url.startsWith("tls:") ? {} : undefined,
    inboxPrefix: `_INBOX_${user}`, // With the default inbox, no reply would be let through.
  });
  await run(bus, `volery.api.${user}`, command).finally(() => bus.close());
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
