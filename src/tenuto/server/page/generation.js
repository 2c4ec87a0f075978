// One answer on its way from the server.
//
//   loading → running ⇄ paused → done, cancelled or failed
//                ↕
//           interrupted, by a lost connection, a restart or a reload
//
// To go on after that, it reads the answer again from its start: from the server's copy if there
// is one, and otherwise by asking again with the same seed. The text so far stays until the new
// one has caught up.

import { chunks, request } from "./api.js";
import { Aligner } from "./tokens.js";

export const ENDS = ["done", "cancelled", "failed"];

/** `pieces` cut the thinking and the content by the tokens that wrote them. */
export const blankAnswer = () => ({
  state: "loading", thinking: "", content: "", pieces: { thinking: [], content: [] }, written: {},
});

const lengthOf = (answer) => answer.thinking.length + answer.content.length;

export class Generation {
  wasRunning = false; // when it was interrupted
  #turn;
  #body;
  #listener;
  #connection = new AbortController();
  #commands = Promise.resolve();

  /** It fills `turn.answer`. `listener` has `changed(state)` and `received(chunk)`. */
  constructor(turn, body, listener) {
    this.#turn = turn;
    this.#body = body;
    this.#listener = listener;
  }

  get state() {
    return this.#turn.answer.state;
  }

  get ended() {
    return ENDS.includes(this.state);
  }

  get #route() {
    return `generations/${this.#turn.answer.id}`;
  }

  /** Throws only if the server does not take the question. Later, a failure is a state. */
  async start() {
    const reply = await this.#ask().catch((error) => {
      if (!this.ended) throw error;
    });
    if (reply) this.#read(reply);
  }

  /** Commands go out in turn, so that the server ends in the state that the page shows. */
  togglePause() {
    if (this.state === "interrupted") return void this.#recover();
    const pausing = this.state === "running";
    this.#become(pausing ? "paused" : "running");
    this.#commands = this.#commands
      .then(() => request("POST", `${this.#route}/${pausing ? "pause" : "resume"}`))
      .catch((error) => this.#interrupt(error));
  }

  stop() {
    this.#giveUp("cancelled");
  }

  async #ask() {
    const reply = await request("POST", "chat", { body: this.#body, signal: this.#connection.signal });
    this.#turn.answer.id = reply.headers.get("X-Generation-Id");
    return reply;
  }

  async #recover() {
    const { signal } = (this.#connection = new AbortController());
    this.#become("loading");
    try {
      const known = await request("POST", `${this.#route}/resume`, { signal }).catch((error) => {
        if (error.passes) throw error;
      });
      const isThere = known && !["cancelled", "failed"].includes((await known.json()).state);
      this.#read(await (isThere ? request("GET", `${this.#route}/stream`, { signal }) : this.#ask()));
    } catch (error) {
      if (error.passes) this.#interrupt(error);
      else this.#giveUp("failed", error);
    }
  }

  async #read(reply) {
    const [turn, aligner, { signal }] = [this.#turn, new Aligner(), this.#connection];
    const answer = { ...blankAnswer(), id: turn.answer.id };
    this.#become("running");
    try {
      for await (const chunk of chunks(reply)) {
        if (signal.aborted) return;
        record(answer, chunk, aligner, this.#body.model);
        if (lengthOf(answer) < lengthOf(turn.answer) && !chunk.done) continue;
        turn.answer = Object.assign(answer, { state: this.state });
        this.#listener.received(chunk);
        if (chunk.done) this.#become(chunk.done_reason === "cancelled" ? "cancelled" : "done");
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.passes) this.#interrupt(error);
      else this.#giveUp("failed", error);
    }
  }

  #interrupt(error) {
    if (this.ended || this.state === "interrupted") return;
    this.wasRunning = this.state !== "paused";
    this.#connection.abort();
    this.#become("interrupted", error);
  }

  /** Hanging up cancels a generation, but one that is paused would wait on disk for days. */
  #giveUp(state, error) {
    if (this.ended) return;
    if (this.#turn.answer.id) request("DELETE", this.#route, { keepalive: true }).catch(() => {});
    this.#connection.abort();
    this.#become(state, error);
  }

  #become(state, error) {
    if (this.ended) return;
    Object.assign(this.#turn.answer, { state, error: error?.message });
    this.#listener.changed(state);
  }
}

function record(answer, chunk, aligner, model) {
  for (const token of chunk.logprobs ?? []) {
    const writer = token.model ?? model;
    answer.written[writer] = (answer.written[writer] ?? 0) + 1;
    aligner.add(token);
  }
  for (const part of ["thinking", "content"]) {
    if (!chunk.message[part]) continue;
    answer[part] += chunk.message[part];
    answer.pieces[part].push(...aligner.split(chunk.message[part], part));
  }
  if (chunk.tokens_by_model) answer.written = chunk.tokens_by_model;
  if (chunk.done) answer.last = { ...chunk, message: undefined, logprobs: undefined };
}
