// The box under the chat. What is in it outlives a reload, and its text a closed tab.

import { $, element, kept, onSingleClick, say } from "./dom.js";
import { readPicture, thumbnail } from "./pictures.js";

const box = $("#message");
const [ownText, latestText] = ["sessionStorage", "localStorage"].map((s) => kept(s, "tenuto.unsent.1"));
const ownPictures = kept("sessionStorage", "tenuto.pictures.1");
let images = ownPictures.read() ?? [];

/** Says why a message was not sent. */
export const complain = (text) => say($("#refusal"), text);

/** `send(text, images)` says whether it has taken them. */
export function watchComposer(send) {
  const submit = () => {
    if (!(box.value.trim() || images.length) || !send(box.value, images)) return;
    fill("", []);
  };
  fill(box.value || (ownText.read() ?? latestText.read() ?? ""), images);
  onSingleClick($("#send"), submit);
  box.addEventListener("input", keepText);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  });
  $("#attach").addEventListener("click", () => $("#files").click());
  $("#files").addEventListener("change", ({ target }) => attach(target.files).then(() => (target.value = "")));
  box.addEventListener("paste", (event) => {
    // Text that is copied from an office program comes with a picture of itself.
    if (!event.clipboardData.types.includes("text/plain")) take(event, event.clipboardData.files);
  });
  window.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  window.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
}

/** For a message that was refused. It goes before what has been typed since. */
export function giveBack(text, pictures) {
  fill([text, box.value].filter(Boolean).join("\n\n"), [...pictures, ...images]);
}

function take(event, files) {
  if (!files.length) return;
  event.preventDefault();
  attach(files);
}

async function attach(files) {
  complain("");
  for (const file of [...files]) {
    await readPicture(file).then((url) => fill(box.value, [...images, url]), (error) => complain(error.message));
  }
}

function fill(text, pictures) {
  [box.value, images] = [text, pictures];
  keepText();
  ownPictures.write([]); // which stays if they are too large to keep
  ownPictures.write(images);
  $("#attached").replaceChildren(...images.map(removable));
}

function removable(url, index) {
  const button = Object.assign(element("button", "", thumbnail(url)), { type: "button" });
  button.title = button.ariaLabel = "Remove this picture";
  button.addEventListener("click", () => fill(box.value, images.toSpliced(index, 1)));
  return button;
}

function keepText() {
  if (box.value || ownText.read()) latestText.write(box.value);
  ownText.write(box.value);
}
