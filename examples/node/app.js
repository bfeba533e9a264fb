// An application that squares numbers on the cluster, and handles each result exactly once,
// whenever it, the scheduler or a server is killed. It uses the stock NATS client alone.
//
//   npm install
//   node app.js ~/.local/share/volery/client.json results.jsonl 1000
import { appendFileSync, readFileSync, truncateSync } from "node:fs";
import { jetstream } from "@nats-io/jetstream";
import { ask, connectAs, retrying } from "./volery.js";

const TAGS = { app: "squares" };
const SCRIPT = 'n=$(cat number.txt); echo $((n * n)) > square.txt';

// A result and the cursor that follows it are one line, so they are saved together or not at all.
// With a database, save them in one transaction.
function readSaved(file) {
  const bytes = readFileSync(file, { flag: "a+" });
  const whole = bytes.subarray(0, bytes.lastIndexOf("\n") + 1);
  truncateSync(file, whole.length);
  return whole.toString().split("\n").filter(Boolean).map((line) => JSON.parse(line));
}

// One key is one job, so it does no harm to send a job again after a restart or a timeout.
async function enqueueAll(bus, api, numbers) {
  const js = jetstream(bus, { timeout: 2000 });
  for (const number of numbers) {
    const job = {
      key: `square-${number}`,
      tags: { ...TAGS, number: `${number}` },
      script: SCRIPT,
      inputs: { "number.txt": Buffer.from(`${number}`).toString("base64") },
    };
    await retrying(() => js.publish(`${api}.enqueue`, JSON.stringify(job)));
  }
}

async function readFile(bus, api, id, path) {
  const parts = [];
  let cursor = null;
  do {
    const page = await ask(bus, `${api}.read`, { id, path, cursor });
    parts.push(Buffer.from(page.data, "base64"));
    cursor = page.cursor;
  } while (cursor);
  return Buffer.concat(parts);
}

// After a very long outage, a job's results may be gone although its change is not.
async function resultOf(bus, api, id) {
  try {
    return { square: Number(await readFile(bus, api, id, "square.txt")) };
  } catch (error) {
    if (error.message.startsWith("not_found: ")) return { error: error.message };
    throw error;
  }
}

async function handleResults(bus, api, file, cursor, left) {
  while (left > 0) {
    const page = await ask(bus, `${api}.changes`, { cursor, wait_s: 1 });
    for (const { id, tags, state, reason, cursor } of page.changes) {
      if (tags.app !== TAGS.app || ["queued", "scheduled", "running"].includes(state)) continue;
      const outcome =
        state === "completed" ? await resultOf(bus, api, id) : { error: `${state}: ${reason}` };
      const line = JSON.stringify({ number: Number(tags.number), ...outcome, cursor });
      appendFileSync(file, `${line}\n`, { flush: true });
      left--;
    }
    cursor = page.cursor;
  }
}

try {
  const [credential, file, count] = process.argv.slice(2);
  if (!(count > 0)) throw new Error("usage: node app.js CREDENTIAL RESULTS.jsonl COUNT");
  const saved = readSaved(file);
  const done = new Set(saved.map(({ number }) => number));
  const numbers = Array.from({ length: count }, (_, n) => n).filter((n) => !done.has(n));
  const { bus, api } = await connectAs(credential);
  await Promise.all([
    enqueueAll(bus, api, numbers),
    handleResults(bus, api, file, saved.at(-1)?.cursor, numbers.length),
  ]).finally(() => bus.close());
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
