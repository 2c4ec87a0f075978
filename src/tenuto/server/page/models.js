// Fetching a model: its size and speed beforehand, then progress and a way to cancel.

import { chunks, get, post, request } from "./api.js";
import { $, announce, fromTemplate, say } from "./dom.js";
import { bytes, shortName } from "./format.js";

const dialog = $("#models");
const rows = new Map(); // by the name that was asked for
let here = new Set();
let fetched;

/** `onFetched(name)` is called when a model has arrived. */
export function watchModels(onFetched) {
  fetched = onFetched;
  for (const button of document.querySelectorAll(".get-model")) button.addEventListener("click", open);
  $("#look-up").addEventListener("submit", async (event) => {
    event.preventDefault();
    const model = $("#wanted").value.trim();
    await asking(async () => offer(await post("page/plan", { model }), "prepend"));
  });
}

/** `listed` is from /api/tags. */
export function markFetched(listed) {
  here = new Set(listed.map(({ name }) => keyOf(name)));
  rows.forEach(showButtons);
}

const keyOf = (name) => shortName(name).toLowerCase();

async function open() {
  dialog.showModal();
  await asking(async () => (await get("page/suggestions")).models.forEach((one) => offer(one, "append")));
}

async function asking(work) {
  say($(".error", dialog), "");
  $("#looking").hidden = false;
  await work().catch((error) => say($(".error", dialog), error.message));
  $("#looking").hidden = true;
}

function offer({ name, about, size_bytes, tokens_per_second: rate, fits = true, obstacle }, place) {
  if (rows.has(keyOf(name))) return;
  const row = { name, root: fromTemplate("#model-row"), connection: null, obstacle };
  const speed = rate && `about ${rate.toPrecision(2) / 1} tokens a second`;
  const facts = [bytes(size_bytes), speed, !fits && "larger than the free memory", about];
  $(".name", row.root).textContent = name;
  $(".hint", row.root).textContent = facts.filter(Boolean).join(" · ");
  say($(".error", row.root), obstacle ?? "");
  $(".fetch", row.root).addEventListener("click", () => pull(row));
  $(".cancel", row.root).addEventListener("click", () => row.connection.abort());
  rows.set(keyOf(name), row);
  $("#offers")[place](row.root);
  showButtons(row);
}

function showButtons({ name, root, connection, obstacle }) {
  const [button, isHere] = [$(".fetch", root), here.has(keyOf(name))];
  Object.assign(button, { hidden: Boolean(connection), disabled: isHere || Boolean(obstacle) });
  button.textContent = isHere ? "Here" : "Download";
  $(".cancel", root).hidden = $("progress", root).hidden = !connection;
}

/** Hanging up stops the download, and the next goes on from there. */
async function pull(row) {
  const { signal } = (row.connection = new AbortController());
  const [status, bar, problem] = [".status", "progress", ".error"].map((part) => $(part, row.root));
  say(problem, "");
  say(status, "Starting");
  showButtons(row);
  try {
    const reply = await request("POST", "pull", { body: { model: row.name }, signal });
    for await (const { status: stage, total, completed = 0 } of chunks(reply)) {
      if (!total) continue;
      Object.assign(bar, { max: total, value: completed });
      say(status, `${stage.startsWith("pulling") ? "Downloading" : stage}: ${bytes(completed)} of ${bytes(total)}`);
    }
    say(status, "Ready");
    announce(`${row.name} is ready`);
    fetched(row.name);
  } catch (error) {
    say(status, signal.aborted ? "Cancelled. A new download goes on from here." : "");
    if (!signal.aborted) say(problem, error.message);
  }
  row.connection = null;
  showButtons(row);
}
