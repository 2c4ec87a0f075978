// A question and its answer, as the page shows them.

import { $, copier, element, fromTemplate, onSingleClick, say } from "./dom.js";
import { count, percent, shortName, speed } from "./format.js";
import { ENDS } from "./generation.js";
import { MarkdownView } from "./markdown.js";
import { Pace } from "./pace.js";
import { thumbnail } from "./pictures.js";
import { explain } from "./tip.js";
import { probability } from "./tokens.js";
import { nameplate, painted, placeOf } from "./writers.js";

export class TurnView {
  root = fromTemplate("#turn");
  #turn;
  #markdown;
  #preview = this.#part(".preview");
  #pace = new Pace();
  #progress = null;
  #thought = { pieces: null, shown: 0 };

  /** `actions` has `ask(turn, question)`, for a sibling, and `step(turn, by)`, to show one. */
  constructor(turn, actions) {
    this.#turn = turn;
    placeOf(turn.request.model);
    const span = (text, piece) => this.#span(text, piece);
    this.#markdown = new MarkdownView(this.#part(".content"), this.#preview, span);
    say(this.#part(".question"), turn.question);
    this.#part(".pictures").append(...turn.images.map(thumbnail));
    copier(this.#part(".copy"), () => turn.answer.content);
    onSingleClick(this.#part(".again"), () => actions.ask(turn, turn.question));
    this.#part(".earlier").addEventListener("click", () => actions.step(turn, -1));
    this.#part(".later").addEventListener("click", () => actions.step(turn, 1));
    this.#watchEditing((question) => actions.ask(turn, question));
    this.update();
  }

  /** Among its siblings, from 0. */
  showPlace(index, total) {
    this.#part(".versions").hidden = total < 2;
    this.#part(".versions span").textContent = `${index + 1} of ${total}`;
    this.#part(".earlier").disabled = index === 0;
    this.#part(".later").disabled = index === total - 1;
  }

  receive({ logprobs: tokens = [], prompt_progress: progress, preview = "" }) {
    if (progress) {
      this.#progress = progress;
      this.#pace.skip();
      Object.assign(this.#part("progress"), { max: progress.total, value: progress.processed });
    }
    if (tokens.length) this.#pace.add(tokens.length);
    this.#preview.textContent = preview;
    this.update();
  }

  update() {
    const { state, content, pieces, error } = this.#turn.answer;
    const ended = ENDS.includes(state);
    if (state !== this.root.dataset.state) this.#pace.setPaused(state !== "running");
    this.root.dataset.state = state;
    if (ended || state === "interrupted") this.#preview.textContent = "";
    this.#showThinking(pieces.thinking, Boolean(content) || ended);
    this.#markdown.show(pieces.content, ended);
    this.#part(".copy").hidden = !(ended && content);
    this.#part(".again").hidden = !ended;
    say(this.#part(".error"), error ?? "");
    this.#showLegend();
    this.#part("progress").hidden = !(state === "running" && this.#progress && !this.#tokens);
    this.#part(".status").textContent = this.#facts().filter(Boolean).join(" · ");
  }

  #part(selector) {
    return $(selector, this.root);
  }

  get #tokens() {
    return Object.values(this.#turn.answer.written).reduce((sum, n) => sum + n, 0);
  }

  #watchEditing(ask) {
    const [form, box] = [this.#part(".editor"), this.#part(".editor textarea")];
    const show = (editing) => {
      [form.hidden, this.#part(".asked").hidden] = [!editing, editing];
      (editing ? box : this.#part(".edit")).focus();
    };
    this.#part(".edit").addEventListener("click", () => {
      box.value ||= this.#turn.question;
      show(true);
    });
    this.#part(".leave").addEventListener("click", () => show(false));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (box.value.trim() && ask(box.value)) show(false);
    });
    box.addEventListener("keydown", (event) => {
      if (event.key === "Escape") show(false);
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    });
  }

  #showThinking(pieces, isOver) {
    const [box, thought] = [this.#part(".thinking"), this.#thought];
    if (pieces !== thought.pieces) {
      $(".text", box).replaceChildren();
      Object.assign(thought, { pieces, shown: 0 });
    }
    for (const piece of pieces.slice(thought.shown)) $(".text", box).append(this.#span(piece.text, piece));
    if (box.hidden || isOver !== thought.isOver) box.open = !isOver;
    Object.assign(thought, { shown: pieces.length, isOver });
    box.hidden = !pieces.length;
  }

  #span(text, { tokens }) {
    if (!tokens.length) return element("span", "", text);
    const [teamMember, { model }] = [tokens.at(-1).model, this.#turn.request];
    const span = element("span", teamMember ? "token writer" : "token", text);
    span.style.setProperty("--doubt", (1 - probability(tokens)).toFixed(2));
    explain(span, tokens, model);
    return painted(span, teamMember ?? model);
  }

  #showLegend() {
    if (!this.#tokens) return;
    const shares = Object.entries(this.#turn.answer.written).sort(([a], [b]) => placeOf(a) - placeOf(b));
    const items = shares.map(([model, n]) =>
      element("li", "", nameplate(model), shares.length > 1 ? ` ${percent(n / this.#tokens)}` : ""),
    );
    const scale = element("li", "scale", "sure", element("i", ""), "unsure");
    scale.ariaHidden = true;
    this.#part(".legend").replaceChildren(...items, painted(scale, shares[0][0]));
  }

  #facts() {
    const [{ answer, request }, tokens, { perSecond }] = [this.#turn, this.#tokens, this.#pace];
    const sofar = [tokens && count(tokens, "token"), perSecond && speed(perSecond)];
    switch (answer.state) {
      case "loading":
        return [`Loading ${shortName(request.model)}`];
      case "running":
        return tokens ? sofar : [readingFact(this.#progress)];
      case "paused":
        return ["Paused", ...sofar];
      case "interrupted":
        return ["Interrupted, and can be resumed", sofar[0]];
      case "done":
        return finalFacts(answer.last);
      case "cancelled":
        return ["Stopped", ...sofar];
      default:
        return [];
    }
  }
}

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
