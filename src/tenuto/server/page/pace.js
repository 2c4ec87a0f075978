// How fast tokens arrive, not counting the time spent on the prompt or in a pause.

const BURST_MS = 15; // tokens that come so soon after either were written during it

export class Pace {
  tokens = 0;
  #timedTokens = 0;
  #spentMs = 0;
  #startedAt = performance.now();
  #countedTo = this.#startedAt;
  #paused = false;

  /** 0 until it is known. */
  get perSecond() {
    return this.#timedTokens && (1000 * this.#timedTokens) / this.#spentMs;
  }

  /** The time until now does not count. */
  skip() {
    this.#startedAt = this.#countedTo = performance.now();
  }

  setPaused(paused) {
    this.#paused = paused;
    this.skip();
  }

  add(tokens) {
    const now = performance.now();
    this.tokens += tokens;
    if (this.#paused || now - this.#startedAt < BURST_MS) return;
    this.#timedTokens += tokens;
    this.#spentMs += now - this.#countedTo;
    this.#countedTo = now;
  }
}
