// Says which tokens wrote which text.
//
// A chunk's text is the truth, and its tokens only annotate it. The two are out of step: a token
// may be part of a character, text is held back while it may become a stop string or a tag, and the
// tags around thinking are never sent as text.

export class Aligner {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partial = []; // tokens that have not yet completed a character
  #waiting = []; // {text, tokens}: written, but not yet seen in a chunk's text
  #part = "content";

  add(token) {
    const text = this.#decoder.decode(Uint8Array.from(token.bytes ?? []), { stream: true });
    if (token.bytes?.length) this.#partial.push(token);
    if (text) this.#waiting.push({ text, tokens: this.#partial.splice(0) });
  }

  /** Cuts new `text` of a `part`, thinking or content, into pieces {text, tokens} that join to it. */
  split(text, part) {
    const written = this.#waiting.map((piece) => piece.text).join("");
    const follows = part === this.#part && written.startsWith(text);
    const start = follows ? 0 : written.lastIndexOf(text); // otherwise a tag comes before it
    this.#part = part;
    if (start < 0) return [{ text, tokens: [] }];
    this.#take(start);
    return this.#take(text.length);
  }

  #take(length) {
    const taken = [];
    while (length > 0) {
      const [first] = this.#waiting;
      const text = first.text.slice(0, length);
      taken.push({ text, tokens: first.tokens });
      length -= text.length;
      first.text = first.text.slice(text.length);
      if (!first.text) this.#waiting.shift();
    }
    return taken;
  }
}

/** That of all of `tokens`, one after the other. */
export const probability = (tokens) =>
  Math.exp(tokens.reduce((sum, token) => sum + token.logprob, 0));

/** A token with its white space made visible, or its bytes if they are no whole characters. */
export function spelling({ token, bytes }) {
  if (!bytes?.length) return "(end)";
  if (token.includes("\ufffd")) {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
  return token.replace(/[ \n\t]/g, (space) => ({ " ": "·", "\n": "↵", "\t": "⇥" })[space]);
}
