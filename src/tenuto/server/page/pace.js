// How fast tokens arrive, not counting the time spent on the prompt or in a pause.

const LEAST_MS = 100; // tokens can come in a burst

export class Pace {
  tokens = 0;
  #spentMs = 0;
  #since = performance.now();
  #paused = false;

  get perSecond() {
    return (1000 * this.tokens) / Math.max(this.#spentMs, LEAST_MS);
  }

  /** The time until now does not count. */
  skip() {
    this.#since = performance.now();
  }

  setPaused(paused) {
    this.#paused = paused;
    this.skip();
  }

  add(tokens) {
    this.tokens += tokens;
    if (!this.#paused) this.#spentMs += performance.now() - this.#since;
    this.skip();
  }
}
