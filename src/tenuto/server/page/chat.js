// The chat that is shown, and the controls under it. The address names it, so Back and a reload
// find it again. An answer goes on while another chat is shown.

import { complain, giveBack, watchComposer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { $, announce, onSingleClick } from "./dom.js";
import { blankAnswer, ENDS, Generation } from "./generation.js";
import { deleteChat, deleteTurn, saveTurn, updateChat } from "./library.js";
import { checkSettings, chatRequest, chosenSettings } from "./settings.js";
import { TurnView } from "./turn.js";

const NEAR_END = 24; // pixels
const SAVE_EVERY_MS = 500;
const TITLE_LENGTH = 80;

const [send, pause, stop] = ["#send", "#pause", "#stop"].map((id) => $(id));
const working = new Map(); // {generation, view, conversation}, by the id of an unfinished turn
let views = new Map(); // of the chat that is shown, by their turns' ids
let shown = new Conversation();
let ready = false;
let following = true;
let changed;

const current = () => working.get(shown.leaf)?.generation;
const isWriting = () => ["loading", "running"].includes(current()?.state);

export const shownChat = () => shown.id;

/** `onChange` is called when the server may have loaded or unloaded something. */
export function watchChat(onChange) {
  changed = onChange;
  watchComposer((question, images) => ask(shown.leaf, question, images, giveBack));
  onSingleClick(pause, () => current().togglePause());
  onSingleClick(stop, () => current().stop());
  $("#new-chat").addEventListener("click", () => {
    location.hash = "";
    announce("New chat");
    keepFocus();
  });
  for (const example of $("#examples").children) {
    onSingleClick(example, () => ask(null, example.textContent, [], giveBack));
  }
  window.addEventListener("hashchange", open);
  window.addEventListener("pagehide", () => working.forEach(({ turn }) => saveTurn(turn)));
  followTheEnd($("#scroller"));
  open();
}

/** Whether there is a model to talk to. */
export function setReady(isReady) {
  ready = isReady;
  showControls();
}

/** Answers that were cut off go on, and texts that could not be parsed are. */
export function serverIsBack() {
  for (const { generation } of working.values()) {
    if (generation.state === "interrupted" && generation.wasRunning) generation.togglePause();
  }
  views.forEach((view) => view.update());
}

/** The server lets go of its unfinished answers too. */
export async function remove(id) {
  const conversation = await find(id);
  for (const turn of conversation?.turns.values() ?? []) {
    if (!ENDS.includes(turn.answer.state)) (working.get(turn.id) ?? follow(conversation, turn)).generation.stop();
  }
  await deleteChat(id);
  if (id === shown.id) location.hash = "";
}

export const find = async (id) =>
  [...working.values()].find(({ conversation }) => conversation.id === id)?.conversation ??
  (id === shown.id && shown.turns.size ? shown : Conversation.read(id));

async function open() {
  const wanted = location.hash;
  const conversation = wanted.length > 1 && (await find(wanted.slice(1)));
  if (wanted !== location.hash || conversation === shown) return;
  [shown, views, following] = [conversation || new Conversation(), new Map(), true];
  complain("");
  show();
  document.dispatchEvent(new Event("chatshown"));
}

function show() {
  const roots = shown.path().map((turn) => {
    if (!ENDS.includes(turn.answer.state) && !working.has(turn.id)) {
      turn.answer.state = "interrupted";
      follow(shown, turn);
    }
    const view = working.get(turn.id)?.view ?? views.get(turn.id) ?? new TurnView(turn, ACTIONS);
    const siblings = shown.children(turn.parent);
    views.set(turn.id, view);
    view.showPlace(siblings.indexOf(turn), siblings.length);
    return view.root;
  });
  const list = $("#turns");
  [...list.children].filter((root) => !roots.includes(root)).forEach((root) => root.remove());
  list.append(...roots.slice(list.children.length));
  showControls();
}

const ACTIONS = {
  ask: (turn, question) => ask(turn.parent, question, turn.images),

  step(turn, by) {
    const siblings = shown.children(turn.parent);
    const next = siblings[siblings.indexOf(turn) + by];
    shown.goThrough(next.id);
    updateChat(shown.id, { leaf: shown.leaf });
    following = false;
    show();
    $(".versions button:enabled", views.get(next.id).root).focus();
  },
};

/** Says whether it was asked. If the server then refuses it, `takeBack` gets it. */
function ask(parent, question, images, takeBack) {
  if (!ready || isWriting()) {
    complain(ready ? "Wait for the answer to end, or press Stop." : "There is no model to ask yet.");
    return false;
  }
  if (!checkSettings()) return false;
  current()?.stop();
  complain("");
  const [conversation, former] = [shown, shown.leaf];
  const turn = conversation.add(parent, { question, images, request: chosenSettings(), answer: blankAnswer() });
  const title = [...(question.trim() || "A picture")].slice(0, TITLE_LENGTH).join("");
  updateChat(conversation.id, { leaf: turn.id, updated: Date.now() }, { title });
  saveTurn(turn);
  follow(conversation, turn).generation.start().catch((error) => {
    withdraw(conversation, turn, former);
    takeBack?.(question, images);
    complain(error.message);
  });
  if (location.hash !== `#${conversation.id}`) history.pushState(null, "", `#${conversation.id}`);
  following = true;
  announce("Answering");
  show();
  return true;
}

function withdraw(conversation, turn, leaf) {
  working.delete(turn.id);
  conversation.turns.delete(turn.id);
  conversation.leaf = leaf;
  deleteTurn(turn.id);
  if (conversation.turns.size) updateChat(conversation.id, { leaf });
  else deleteChat(conversation.id);
  show();
  changed();
}

function follow(conversation, turn) {
  const view = new TurnView(turn, ACTIONS);
  let savedAt = 0;
  const generation = new Generation(turn, chatRequest(turn.request, conversation.messagesFor(turn)), {
    received(chunk) {
      view.receive(chunk);
      const wait = SAVE_EVERY_MS + turn.answer.content.length / 10; // a long one takes longer
      if (performance.now() - savedAt < wait) return;
      savedAt = performance.now();
      saveTurn(turn);
    },
    changed(state) {
      if (generation.ended) working.delete(turn.id);
      view.update();
      saveTurn(turn);
      const news = { paused: "Paused", cancelled: "Stopped", done: turn.answer.content }[state];
      if (news) announce(news);
      if (conversation === shown && !isWriting()) complain("");
      showControls();
      changed(state === "interrupted");
    },
  });
  return working.set(turn.id, { generation, view, conversation, turn }).get(turn.id);
}

function showControls() {
  const [focused, state] = [document.activeElement, current()?.state];
  const rests = state === "paused" || state === "interrupted";
  $("#welcome").hidden = !ready || shown.turns.size > 0;
  send.disabled = !ready || isWriting();
  pause.hidden = stop.hidden = !state;
  pause.disabled = state === "loading";
  pause.textContent = rests ? "Resume" : "Pause";
  pause.classList.toggle("primary", rests);
  if (focused?.closest("[hidden], :disabled")) keepFocus();
}

/** For when the focused button is gone. On a phone this would raise the keyboard over the answer. */
function keepFocus() {
  if (!matchMedia("(pointer: coarse)").matches) $("#message").focus();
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
