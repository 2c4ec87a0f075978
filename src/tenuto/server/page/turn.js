// A question and its answer, as the page shows them.

import { $, announce, element, say } from "./dom.js";
import { count, percent, shortName, speed } from "./format.js";
import { Pace } from "./pace.js";
import { explain } from "./tip.js";
import { Aligner, probability } from "./tokens.js";
import { nameplate, painted, placeOf } from "./writers.js";

const FENCE = /^ *```/gm;

export class Turn {
  root = $("#turn").content.firstElementChild.cloneNode(true);
  content = "";
  #aligner = new Aligner();
  #pace = new Pace();
  #written = new Map(); // tokens, by model
  #model;
  #state;
  #progress = null;
  #last = null; // the chunk that is done

  constructor(question, model) {
    this.question = question;
    this.#model = model;
    placeOf(model);
    this.#part(".question").textContent = question;
    this.#part(".copy").addEventListener("click", () => this.#copy());
    this.become("loading");
  }

  receive(chunk) {
    const { message, logprobs: tokens = [], prompt_progress: progress } = chunk;
    if (progress) this.#read(progress);
    if (tokens.length) this.#count(tokens);
    if (message.thinking) this.#think(message.thinking);
    if (message.content) this.#write(message.content);
    if (chunk.done) this.#last = chunk;
    if (chunk.tokens_by_model) this.#written = new Map(Object.entries(chunk.tokens_by_model));
    this.#part(".preview").textContent = chunk.preview ?? "";
    this.#showLegend();
    this.#showStatus();
  }

  /** `state` is a Generation's. */
  become(state) {
    this.#state = this.root.dataset.state = state;
    this.#pace.setPaused(state === "paused");
    this.#showStatus();
  }

  end(error) {
    this.#part(".preview").textContent = "";
    this.#part(".copy").hidden = !(this.content && navigator.clipboard);
    this.#part(".again").hidden = false;
    say(this.#part(".error"), error?.message ?? "");
    if (!error) announce(this.#state === "done" ? this.content : "Stopped");
  }

  #part(selector) {
    return $(selector, this.root);
  }

  #read(progress) {
    this.#progress = progress;
    this.#pace.skip();
    Object.assign(this.#part("progress"), { max: progress.total, value: progress.processed });
  }

  #count(tokens) {
    this.#pace.add(tokens.length);
    for (const token of tokens) {
      const model = token.model ?? this.#model;
      this.#aligner.add(token);
      this.#written.set(model, (this.#written.get(model) ?? 0) + 1);
    }
  }

  #think(text) {
    const thinking = this.#part(".thinking");
    if (thinking.hidden) Object.assign(thinking, { hidden: false, open: true });
    const spans = this.#aligner.split(text, "thinking").map((piece) => this.#span(piece));
    $(".text", thinking).append(...spans);
  }

  #write(text) {
    if (!this.content) this.#part(".thinking").open = false;
    for (const piece of this.#aligner.split(text, "content")) {
      const [span, wasCode] = [this.#span(piece), inCode(this.content)];
      this.content += piece.text;
      span.classList.toggle("code", wasCode || inCode(this.content));
      this.#part(".content").append(span);
    }
  }

  #span({ text, tokens }) {
    if (!tokens.length) return element("span", "", text);
    const teamMember = tokens.at(-1).model;
    const span = element("span", teamMember ? "token writer" : "token", text);
    span.style.setProperty("--doubt", (1 - probability(tokens)).toFixed(2));
    explain(span, tokens, this.#model);
    return painted(span, teamMember ?? this.#model);
  }

  #showLegend() {
    const total = [...this.#written.values()].reduce((sum, n) => sum + n, 0);
    if (!total) return;
    const shares = [...this.#written].sort(([a], [b]) => placeOf(a) - placeOf(b));
    const items = shares.map(([model, n]) =>
      element("li", "", nameplate(model), shares.length > 1 ? ` ${percent(n / total)}` : ""),
    );
    const scale = element("li", "scale", "sure", element("i", ""), "unsure");
    scale.ariaHidden = true;
    this.#part(".legend").replaceChildren(...items, painted(scale, shares[0][0]));
  }

  #showStatus() {
    const reading = this.#state === "running" && this.#progress && !this.#pace.tokens;
    this.#part("progress").hidden = !reading;
    this.#part(".status").textContent = this.#facts().filter(Boolean).join(" · ");
  }

  #facts() {
    const { tokens, perSecond } = this.#pace;
    const sofar = [tokens && count(tokens, "token"), perSecond && speed(perSecond)];
    switch (this.#state) {
      case "loading":
        return [`Loading ${shortName(this.#model)}`];
      case "running":
        return tokens ? sofar : [readingFact(this.#progress)];
      case "paused":
        return ["Paused", ...sofar];
      case "done":
        return finalFacts(this.#last);
      case "cancelled":
        return ["Stopped", ...sofar];
      default:
        return [];
    }
  }

  async #copy() {
    const button = this.#part(".copy");
    const copying = navigator.clipboard.writeText(this.content);
    button.textContent = await copying.then(() => "Copied", () => "The browser did not allow it");
    announce(button.textContent);
    setTimeout(() => (button.textContent = "Copy"), 2000);
  }
}

const inCode = (text) => (text.match(FENCE) ?? []).length % 2 === 1;

function readingFact(progress) {
  if (!progress) return "Reading the prompt";
  return `Reading the prompt: ${progress.processed} of ${count(progress.total, "token")}`;
}

function finalFacts({ timings, eval_count, done_reason, truncated_messages }) {
  return [
    done_reason === "length" && "Cut off at its length limit",
    count(eval_count, "token"),
    timings.predicted_per_second && speed(timings.predicted_per_second),
    timings.draft_n && `${percent(timings.draft_n_accepted / timings.draft_n)} of guesses kept`,
    truncated_messages && `${count(truncated_messages, "earlier message")} did not fit`,
  ];
}
