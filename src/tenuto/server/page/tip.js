// What else a token might have been: on hover, on a tap, and under the arrow keys.

import { $, announce, element } from "./dom.js";
import { percent } from "./format.js";
import { probability, spelling } from "./tokens.js";
import { nameplate, painted } from "./writers.js";

const GAP = 8;

const tip = $("#tip");
const details = new WeakMap();
let current = null;

/** Makes `span` tell of the `tokens` that `model` wrote there. */
export function explain(span, tokens, model) {
  details.set(span, { tokens, model });
}

export function watchTokens(scroller) {
  const tokenOf = (event) => event.target.closest(".token");
  const byMouse = (action) => (event) => event.pointerType === "mouse" && action(event);
  scroller.addEventListener("pointermove", byMouse((event) => show(tokenOf(event))));
  scroller.addEventListener("pointerleave", byMouse(() => show(null)));
  scroller.addEventListener("scroll", place);
  scroller.addEventListener("keydown", step);
  scroller.addEventListener("focusin", ({ target }) => {
    if (target.matches(".text:focus-visible")) show($(".token", target));
  });
  scroller.addEventListener("focusout", () => show(null));
  document.addEventListener("click", (event) => show(tokenOf(event)));
  document.addEventListener("keydown", (event) => event.key === "Escape" && show(null));
  window.addEventListener("resize", place);
}

function step(event) {
  if (!event.target.matches(".text") || event.shiftKey || event.altKey) return;
  const spans = [...event.target.querySelectorAll(".token")];
  const at = spans.indexOf(current);
  const moves = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: spans.length - 1 };
  const span = spans[Math.max(0, moves[event.key])];
  if (!span) return;
  event.preventDefault();
  span.scrollIntoView({ block: "nearest" });
  show(span);
  announce(tip.innerText);
}

function show(span) {
  if (span === current) return;
  current?.classList.remove("current");
  current = span;
  if (span) {
    const { tokens, model } = details.get(span);
    span.classList.add("current");
    tip.replaceChildren(...tokens.map((token) => table(token, token.model ?? model)));
  }
  place();
}

function table(token, model) {
  const isChosen = (other) => String(other.bytes ?? "") === String(token.bytes);
  const top = token.top_logprobs ?? [];
  const rows = (top.some(isChosen) ? top : [...top, token]).map((other) => {
    const share = probability([other]);
    const cells = [element("td", "", spelling(other)), element("td", "", percent(share))];
    const row = element("tr", isChosen(other) ? "chosen" : "", ...cells);
    row.style.setProperty("--share", share);
    return row;
  });
  const summary = `${percent(probability([token]))} sure`;
  const caption = element("caption", "", nameplate(model), " ", element("span", "", summary));
  return painted(element("table", "", caption, ...rows), model);
}

/** Below its token if there is room, and otherwise above. */
function place() {
  const box = current && [...current.getClientRects()].at(-1);
  const view = $("#scroller").getBoundingClientRect();
  tip.hidden = !box || box.bottom < view.top || box.top > view.bottom;
  if (tip.hidden) return;
  const { offsetWidth: width, offsetHeight: height } = tip;
  const fits = box.bottom + height + 2 * GAP < window.innerHeight;
  const top = fits ? box.bottom + GAP : box.top - GAP - height;
  tip.style.top = `${Math.max(GAP, top)}px`;
  tip.style.left = `${Math.max(GAP, Math.min(box.left, window.innerWidth - width - GAP))}px`;
}
