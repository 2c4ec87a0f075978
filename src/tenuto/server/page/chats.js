// The list of chats: open, rename, export and delete.

import { find, remove, shownChat } from "./chat.js";
import { $, element, fromTemplate } from "./dom.js";
import { shortName } from "./format.js";
import { listChats, onChange, updateChat } from "./library.js";

const dialog = $("#chat-options");
let chosen; // the chat that the dialog is about

export function watchChats() {
  onChange(list);
  document.addEventListener("chatshown", list);
  $("form", dialog).addEventListener("submit", () => {
    updateChat(chosen.id, { title: $("#title").value.trim() || chosen.title });
  });
  $("#export-markdown").addEventListener("click", () => download("md", asMarkdown));
  $("#export-json").addEventListener("click", () => download("json", asSavedChat));
  $("#delete").addEventListener("click", () => {
    if (!confirm(`Delete “${chosen.title}”, with all its versions? This cannot be undone.`)) return;
    dialog.close();
    remove(chosen.id);
  });
  list();
}

async function list() {
  const chats = await listChats();
  $("#chat-list").replaceChildren(...chats.map(row));
  $("#no-chats").hidden = chats.length > 0;
}

function row(chat) {
  const item = fromTemplate("#chat-row");
  const [link, options] = item.children;
  Object.assign(link, { href: `#${chat.id}`, textContent: chat.title, ariaCurrent: chat.id === shownChat() });
  link.addEventListener("click", () => $("#chats").togglePopover(false));
  options.ariaLabel = `Options for ${chat.title}`;
  options.addEventListener("click", () => {
    [chosen, $("#title").value] = [chat, chat.title];
    dialog.showModal();
  });
  return item;
}

/** Of the versions that are shown. */
async function download(extension, write) {
  const text = write((await find(chosen.id)).path());
  const name = chosen.title.replace(/[^\p{L}\p{N}]+/gu, " ").trim().slice(0, 60) || "chat";
  const href = URL.createObjectURL(new Blob([text]));
  Object.assign(element("a", ""), { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function asMarkdown(turns) {
  const parts = turns.flatMap(({ question, images, request, answer }) => [
    "## You",
    ...images.map((url) => `![](${url})`),
    question,
    `## ${shortName(request.model)}`,
    answer.content,
  ]);
  return `${[`# ${chosen.title.replace(/\s+/g, " ")}`, ...parts.filter(Boolean)].join("\n\n")}\n`;
}

/** The file that `/load` takes in `tenuto run`. */
function asSavedChat(turns) {
  const messages = turns.flatMap(({ question, images, answer }) => [
    { role: "user", content: question, ...(images.length && { images }) },
    { role: "assistant", content: answer.content },
  ]);
  const [{ model, system }, version] = [turns.at(-1).request, messages.some((m) => m.images) ? 2 : 1];
  const saved = { format: "tenuto-chat", version, model, system: system ?? null, settings: {}, messages };
  return JSON.stringify(saved, null, 2);
}
