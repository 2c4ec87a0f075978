// Starts the page, and keeps what it knows of the server fresh.

import { get, hasKey, useKey } from "./api.js";
import { serverIsBack, setReady, watchChat } from "./chat.js";
import { watchChats } from "./chats.js";
import { $, say } from "./dom.js";
import { showMemory } from "./memory.js";
import { markFetched, watchModels } from "./models.js";
import { choose, hasModel, offerModels, watchSettings } from "./settings.js";
import { watchTokens } from "./tip.js";

const WAITING_MS = 2000; // for a model, or for the server to come back
const IDLE_MS = 15000; // each request is a line in the server's log

let timer;
let latest = 0;
let wasAway = false;

async function refresh() {
  clearTimeout(timer);
  const own = ++latest;
  const replies = Promise.all([get("tags"), get("ps")]);
  const [tags, ps, error] = await replies.catch((failure) => [null, null, failure]);
  if (own !== latest) return;
  const locked = error?.status === 401;
  showLock(locked);
  say($("#trouble"), error && !locked ? error.message : "");
  if (!error) {
    offerModels(tags.models, ps.models);
    markFetched(tags.models);
    showMemory(ps);
  }
  $("#empty").hidden = Boolean(error) || hasModel();
  setReady(hasModel() && !locked);
  const isBack = wasAway && !error;
  wasAway = Boolean(error);
  if (!locked && !document.hidden) timer = setTimeout(refresh, hasModel() && !error ? IDLE_MS : WAITING_MS);
  if (isBack) serverIsBack();
}

/** After a lost connection it waits, or a server that keeps refusing would be asked without end. */
function refreshAfter(isLost) {
  if (!isLost) return refresh();
  [wasAway, latest] = [true, latest + 1];
  clearTimeout(timer);
  timer = setTimeout(refresh, WAITING_MS);
}

function showLock(locked) {
  const changes = $("#locked").hidden === locked;
  $("#locked").hidden = !locked;
  $("#wrong-key").hidden = !(locked && hasKey());
  if (changes) $(locked ? "#key" : "#message").focus();
}

$("#locked").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("#key").value);
  $("#key").value = "";
  $("#wrong-key").hidden = true;
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());
for (const button of document.querySelectorAll("dialog .close")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}

watchSettings();
watchTokens($("#scroller"));
watchChat(refreshAfter);
watchChats();
watchModels((name) => refresh().then(() => choose(name)));
refresh();
