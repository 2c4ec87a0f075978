// The conversation, and the controls under it. Only its last turn can be under way.

import { $, announce } from "./dom.js";
import { Generation } from "./generation.js";
import { chatRequest, checkSettings } from "./settings.js";
import { Turn } from "./turn.js";

const NEAR_END = 24; // pixels

const [message, send, pause, stop] = ["#message", "#send", "#pause", "#stop"].map((id) => $(id));
const turns = [];
let generation = null;
let ready = false;
let following = true;
let changed;

const busy = () => Boolean(generation && !generation.ended);

/** `onChange` is called when the server may have loaded or unloaded something. */
export function watchChat(onChange) {
  changed = onChange;
  $("#composer").addEventListener("submit", submit);
  message.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submit(event);
  });
  pause.addEventListener("click", () => generation.togglePause());
  stop.addEventListener("click", () => generation.stop());
  $("#new-chat").addEventListener("click", clear);
  for (const example of $("#examples").children) {
    example.addEventListener("click", () => mayAsk() && ask(example.textContent));
  }
  window.addEventListener("pagehide", () => generation?.stop());
  followTheEnd($("#scroller"));
}

/** Whether there is a model to talk to. */
export function setReady(isReady) {
  ready = isReady;
  showControls();
}

const mayAsk = () => ready && !busy() && checkSettings();

function submit(event) {
  event.preventDefault();
  if (!message.value.trim() || !mayAsk()) return;
  ask(message.value);
  message.value = "";
}

function ask(question) {
  const body = chatRequest([...turns.flatMap(messagesOf), { role: "user", content: question }]);
  const turn = new Turn(question, body.model);
  $(".again", turn.root).addEventListener("click", again);
  turns.push(turn);
  $("#turns").append(turn.root);
  following = true;
  generation = new Generation((state) => {
    turn.become(state);
    if (state === "paused") announce("Paused");
    if (generation.ended) turn.end(generation.error);
    showControls();
    changed();
  });
  generation.run(body, (chunk) => turn.receive(chunk));
  announce("Answering");
  showControls();
}

/** A question without an answer is left out, since many templates insist that roles alternate. */
function messagesOf({ question, content }) {
  if (!content) return [];
  return [
    { role: "user", content: question },
    { role: "assistant", content },
  ];
}

function again() {
  if (!mayAsk()) return;
  const last = turns.pop();
  last.root.remove();
  ask(last.question);
  keepFocus();
}

function clear() {
  generation?.stop();
  turns.length = 0;
  $("#turns").replaceChildren();
  announce("New chat");
  showControls();
  message.focus();
}

function showControls() {
  const focused = document.activeElement;
  $("#welcome").hidden = !ready || turns.length > 0;
  send.disabled = !ready;
  send.hidden = busy();
  pause.hidden = stop.hidden = !busy();
  pause.disabled = generation?.state === "loading";
  pause.textContent = generation?.state === "paused" ? "Resume" : "Pause";
  pause.classList.toggle("primary", generation?.state === "paused");
  if (focused?.closest("[hidden]")) keepFocus();
}

/** For when the focused button is gone. On a phone this would raise the keyboard over the answer. */
function keepFocus() {
  if (!matchMedia("(pointer: coarse)").matches) message.focus();
}

/** New text stays in view, unless the reader has scrolled up. */
function followTheEnd(scroller) {
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  });
  new ResizeObserver(() => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  }).observe($("#turns"));
}
