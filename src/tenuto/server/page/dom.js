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
