// Submit a job and follow it with the stock NATS client alone.
//
//   npm install
//   node submit.js ~/.local/share/volery/client.json echo hello

import { randomUUID } from "node:crypto";
import { ask, connectAs } from "./volery.js";

async function run(bus, api, command) {
  // The key makes it safe to send the job again.
  const { id, warning } = await ask(bus, `${api}.submit`, { command, key: randomUUID() });
  if (warning) console.error(warning);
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
  const { bus, api } = await connectAs(file);
  await run(bus, api, command).finally(() => bus.close());
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
