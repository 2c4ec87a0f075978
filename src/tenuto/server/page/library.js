// The conversations, kept in the browser.
//
// A chat is {id, title, updated, leaf}, and its turns form a tree: an edited question or a second
// answer is a sibling of the first. Each turn is a record of its own, so two tabs that write to
// one chat lose nothing of each other's.

import { $, say } from "./dom.js";

const VERSION = 1;
const NOT_KEPT = "This browser does not let the page keep your chats. Export what you need.";

const otherTabs = new BroadcastChannel("tenuto.chats");
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("tenuto", VERSION);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("chats", { keyPath: "id" });
    opening.result.createObjectStore("turns", { keyPath: "id" }).createIndex("chat", "chat");
  };
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});
database.catch(() => {});

/** `work(chats, turns)` may return a request, whose result this gives. */
async function transact(mode, work) {
  try {
    const all = (await database).transaction(["chats", "turns"], mode);
    const request = work(all.objectStore("chats"), all.objectStore("turns"));
    await new Promise((resolve, reject) => Object.assign(all, { oncomplete: resolve, onabort: reject }));
    return request?.result;
  } catch {
    say($("#not-kept"), NOT_KEPT);
    return undefined;
  }
}

const listeners = [];
otherTabs.onmessage = () => listeners.forEach((listener) => listener());

/** For any change to the list of chats, in this tab or another. */
export const onChange = (listener) => listeners.push(listener);

async function change(work) {
  await transact("readwrite", work);
  otherTabs.postMessage(null);
  otherTabs.onmessage();
}

export const newId = () =>
  [...crypto.getRandomValues(new Uint32Array(4))].map((n) => n.toString(16).padStart(8, "0")).join("");

export async function listChats() {
  const all = (await transact("readonly", (chats) => chats.getAll())) ?? [];
  return all.sort((a, b) => b.updated - a.updated);
}

export const readChat = (id) => transact("readonly", (chats) => chats.get(id));

export const readTurns = async (id) =>
  (await transact("readonly", (_, turns) => turns.index("chat").getAll(id))) ?? [];

/** `initial` has what a chat starts with. Without it, one that was deleted stays so. */
export const updateChat = (id, changes, initial) =>
  change((chats) => {
    chats.get(id).onsuccess = ({ target: { result: stored = initial } }) =>
      stored && chats.put({ ...stored, id, ...changes });
  });

export const saveTurn = (turn) =>
  transact("readwrite", (chats, turns) => {
    chats.getKey(turn.chat).onsuccess = ({ target }) => target.result && turns.put(turn);
  });

export const deleteTurn = (id) => transact("readwrite", (_, turns) => turns.delete(id));

export const deleteChat = (id) =>
  change((chats, turns) => {
    chats.delete(id);
    turns.index("chat").getAllKeys(id).onsuccess = ({ target }) =>
      target.result.forEach((key) => turns.delete(key));
  });
