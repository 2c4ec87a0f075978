// Each model keeps one colour and one kind of underline for as long as the page is open.

import { element } from "./dom.js";
import { shortName } from "./format.js";

// After Okabe and Ito's palette for colour blindness. The lengths share no factor, so that 30
// models differ in one or the other.
const COLOURS = ["#2f86e0", "#e08a00", "#00a67d", "#cc79a7", "#d55e00", "#8a8f98"];
const LINES = ["solid", "dotted", "dashed", "double", "wavy"];

const places = new Map();

export function placeOf(model) {
  const name = shortName(model);
  if (!places.has(name)) places.set(name, places.size);
  return places.get(name);
}

export function painted(target, model) {
  const place = placeOf(model);
  target.style.setProperty("--writer", COLOURS[place % COLOURS.length]);
  target.style.setProperty("--line", LINES[place % LINES.length]);
  return target;
}

/** A model's name, marked as its tokens are. */
export const nameplate = (model) => painted(element("span", "writer", shortName(model)), model);
