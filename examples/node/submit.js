// Submit a job and follow it with the stock NATS client alone.
//
//   npm install
//   node submit.js ~/.local/share/volery/client.json echo hello

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, TimeoutError } from "@nats-io/transport-node";

const [file, ...command] = process.argv.slice(2);
const { url, user, password, ca } = JSON.parse(readFileSync(file, "utf8").trim());

const bus = await connect({
  servers: url.split(","),
  user,
  pass: password,
  // With `tls` set, the client sends no password to a server that offers clear text.
  tls: ca ? { ca } : url.startsWith("tls:") ? {} : undefined,
  inboxPrefix: `_INBOX_${user}`, // With the default inbox, no reply would be let through.
});

async function ask(verb, request) {
  const [subject, payload] = [`volery.api.${user}.${verb}`, JSON.stringify(request)];
  for (let tries = 0; tries < 20; tries++) {
    try {
      const reply = (await bus.request(subject, payload, { timeout: 2000 })).json();
      if (!reply.error) return reply;
      if (reply.error.code !== "unavailable") throw new Error(reply.error.message);
      await sleep(1000);
    } catch (error) {
      // A scheduler may be taking over. The key makes a second submit safe.
      if (!(error instanceof TimeoutError)) throw error;
    }
  }
  throw new Error(`nobody answered \`${verb}\``);
}

try {
  const { id } = await ask("submit", { command, key: randomUUID() });
  for (let page = { cursor: { task: 0 } }; page.cursor; ) {
    page = await ask("logs", { id, follow: true, wait_s: 1, cursor: page.cursor });
    for (const { stream, data } of page.chunks) process[stream].write(Buffer.from(data, "base64"));
  }
  const { state, reason } = await ask("status", { id });
  if (state !== "completed") throw new Error(`job ${id} ${state}: ${reason}`);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
await bus.close();
