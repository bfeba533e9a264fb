// Turns chunks of output into the latest lines, within fixed bounds.

const LINES_KEPT = 1000;
const LINE_CHARACTERS = 2000;
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export class Transcript {
  /** Each line has a `number`, `rank`, `stream` and `text`. The stream `mark` is for the page's notes. */
  lines = [];
  dropped = 0;
  #sources = new Map();
  #attempt = null;
  #written = 0;

  take({ attempt, rank, stream, data }) {
    if (attempt !== this.#attempt) {
      if (attempt > 1) this.#add(null, "mark").text = `attempt ${attempt}`;
      this.#attempt = attempt;
      this.#sources.clear();
    }
    const name = `${rank} ${stream}`;
    if (!this.#sources.has(name)) this.#sources.set(name, { decoder: new TextDecoder(), open: null });
    const source = this.#sources.get(name);
    const text = source.decoder.decode(bytesOf(data), { stream: true });
    for (const part of text.match(/[^\n]*\n|[^\n]+/g) ?? []) {
      const isKept = source.open && source.open.number >= this.dropped;
      const line = isKept ? source.open : this.#add(rank, stream);
      line.text = overwritten(line.text + part.replace("\n", ""));
      source.open = part.endsWith("\n") ? null : line;
    }
    this.dropped += this.lines.splice(0, Math.max(this.lines.length - LINES_KEPT, 0)).length;
  }

  #add(rank, stream) {
    this.lines.push({ number: this.#written++, rank, stream, text: "" });
    return this.lines.at(-1);
  }
}

/** Returns a line's text without colour codes or trailing carriage returns. */
export function plainText({ text }) {
  return text.replace(ESCAPES, "").replace(/\r+$/, "");
}

/** Returns the text after the last carriage return, as for a progress bar, cut to the maximum length. */
function overwritten(text) {
  const rest = text.slice(text.trimEnd().lastIndexOf("\r") + 1);
  return rest.length > LINE_CHARACTERS ? `${rest.slice(0, LINE_CHARACTERS)}…` : rest;
}

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}
