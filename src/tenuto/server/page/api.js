// The server's routes. Whatever goes wrong becomes an Error that a person can be shown.

import { kept } from "./dom.js";
import { inPlainWords } from "./words.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const BROKEN = "The connection to the server broke.";
const PASSING = [502, 503, 504]; // as a proxy says that the server is away

const keptKey = kept("sessionStorage", "tenuto.key.1");
let key = keptKey.read() ?? "";

export const hasKey = () => Boolean(key);

export function useKey(text) {
  // A header holds bytes, and the server compares those of UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(text.trim()));
  keptKey.write(key);
}

/** With `passes`, the same request may well work later. */
const failure = (message, more) => Object.assign(new Error(message), more);

/** A refusal's Error has the reply's `status`. */
export async function request(method, route, { body, ...options } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const sending = { method, headers, body: body && JSON.stringify(body), ...options };
  const reply = await fetch(`api/${route}`, sending).catch(() => {
    throw failure(UNREACHABLE, { passes: true });
  });
  if (reply.ok) return reply;
  const [{ error }, { status }] = [await reply.json().catch(() => ({})), reply];
  const passes = PASSING.includes(status);
  throw failure(passes && !error ? UNREACHABLE : inPlainWords(error, status), { status, passes });
}

export const get = async (route) => (await request("GET", route)).json();
export const post = async (route, body) => (await request("POST", route, { body })).json();

/** The objects of a streamed reply, up to the last. */
export async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw failure(BROKEN, { passes: true });
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      const chunk = JSON.parse(line);
      if (chunk.error) {
        const passes = /^The (server is shutting down|replica)/.test(chunk.error);
        throw failure(inPlainWords(chunk.error), { passes });
      }
      yield chunk;
      if (chunk.done || chunk.status === "success") return;
    }
  }
}
