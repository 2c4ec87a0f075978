// One answer on its way from the server.
//
//   loading → running ⇄ paused → done, cancelled or failed

import { chunks, request } from "./api.js";

const ENDS = ["done", "cancelled", "failed"];

export class Generation {
  state = "loading";
  error = null;
  #route = null; // known once the server has begun
  #connection = new AbortController();
  #commands = Promise.resolve();
  #changed;

  /** `changed` is called with each new state. */
  constructor(changed) {
    this.#changed = changed;
  }

  get ended() {
    return ENDS.includes(this.state);
  }

  /** Gives each chunk to `receive`. It never throws: a failure is a state. */
  async run(body, receive) {
    try {
      const reply = await request("POST", "chat", { body, signal: this.#connection.signal });
      this.#route = `generations/${reply.headers.get("X-Generation-Id")}`;
      this.#become("running");
      for await (const chunk of chunks(reply)) {
        if (this.ended) break;
        receive(chunk);
        if (chunk.done) this.#become(chunk.done_reason === "cancelled" ? "cancelled" : "done");
      }
    } catch (error) {
      this.#giveUp("failed", error);
    }
  }

  /** Commands go out in turn, so that the server ends in the state that the page shows. */
  togglePause() {
    const pausing = this.state === "running";
    this.#become(pausing ? "paused" : "running");
    this.#commands = this.#commands
      .then(() => request("POST", `${this.#route}/${pausing ? "pause" : "resume"}`))
      .catch((error) => this.#giveUp("failed", error));
  }

  stop() {
    this.#giveUp("cancelled", null);
  }

  /** Hanging up cancels a generation, but one that is paused would wait on disk for days. */
  #giveUp(state, error) {
    if (this.ended) return;
    if (this.#route) request("DELETE", this.#route, { keepalive: true }).catch(() => {});
    this.#connection.abort();
    this.error = error;
    this.#become(state);
  }

  #become(state) {
    if (this.ended) return;
    this.state = state;
    this.#changed(state);
  }
}
