// The server's routes. Whatever goes wrong becomes an Error that a person can be shown.

import { kept } from "./dom.js";

const UNREACHABLE = "The server cannot be reached. Check that `tenuto serve` is running.";
const BROKEN = "The connection broke before the answer ended.";

const keptKey = kept("sessionStorage", "tenuto.key.1");
let key = keptKey.read() ?? "";

export const hasKey = () => Boolean(key);

export function useKey(text) {
  // A header holds bytes, and the server compares those of UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(text.trim()));
  keptKey.write(key);
}

/** A refusal's Error has the reply's `status`. */
export async function request(method, route, { body, ...options } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const sending = { method, headers, body: body && JSON.stringify(body), ...options };
  const reply = await fetch(`api/${route}`, sending).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  const message = error ?? `The server answered with status ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

export const get = async (route) => (await request("GET", route)).json();

/** The objects of a streamed reply, up to the one that is `done`. */
export async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(BROKEN);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      const chunk = JSON.parse(line);
      if (chunk.error) throw new Error(chunk.error);
      yield chunk;
      if (chunk.done) return;
    }
  }
}
