// Elements and storage. Strings only ever enter the page as text nodes.

export const $ = (selector, root = document) => root.querySelector(selector);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Shows `text` in `target`, which is hidden while there is none. */
export function say(target, text) {
  if (target.textContent !== text) target.textContent = text; // or an alert is read out again
  target.hidden = !text;
}

/** For screen readers, which would stutter if they followed a stream. */
export function announce(text) {
  $("#announcer").textContent = text;
}

/** A value in `localStorage` or `sessionStorage`. A browser that blocks those just forgets it. */
export function kept(storage, name) {
  const attempt = (action) => {
    try {
      return action(window[storage]);
    } catch {
      return null;
    }
  };
  return {
    read: () => attempt((store) => JSON.parse(store.getItem(name))),
    write: (value) => attempt((store) => store.setItem(name, JSON.stringify(value))),
  };
}

/** Makes a button copy what `text()` gives. Without TLS, a browser has only the older way. */
export function copier(button, text) {
  const label = button.textContent;
  button.type = "button";
  button.addEventListener("click", async () => {
    const copying = navigator.clipboard?.writeText(text()) ?? copyByCommand(text());
    button.textContent = await copying.then(() => "Copied", () => "The browser did not allow it");
    announce(button.textContent);
    setTimeout(() => (button.textContent = label), 2000);
  });
  return button;
}

async function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  if (!document.execCommand("copy")) throw new Error();
}

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

/** The second click of a double one would hit whatever has taken the button's place. */
export function onSingleClick(target, action) {
  target.addEventListener("click", (event) => {
    event.preventDefault();
    if (event.detail < 2) action();
  });
}
