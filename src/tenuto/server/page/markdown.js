// An answer as Markdown, with each token still marked.
//
// The server parses the text into a tree, whose leaves say where they were in it. Until that
// arrives, or if it cannot, the text is shown as it was written. Only the last blocks are parsed
// again as the text grows.

import { post } from "./api.js";
import { copier, element } from "./dom.js";

const EVERY_MS = 150;
const OPEN_BLOCKS = 2; // that later text may still change
const TAGS = /^(p|h[1-6]|[uo]l|li|blockquote|hr|table|thead|tbody|t[rhd]|em|strong|s|code|span)$/;
const ADDRESS = /^(https?|mailto):/i;

export class MarkdownView {
  #root;
  #tail; // the text that is not parsed yet, and then the preview
  #pending = element("span", "");
  #span;
  #pieces = null;
  #taken = 0; // of the pieces
  #characters = []; // code points
  #pieceAt = []; // for each of those
  #blocks = []; // {start, node}
  #parsedTo = 0;
  #isWhole = false; // the text has ended
  #wanted = false;
  #working = false;

  /** `span(text, piece)` makes the element for some of a piece's text. */
  constructor(root, preview, span) {
    this.#root = root;
    this.#span = span;
    this.#tail = element("span", "tail", this.#pending, preview);
  }

  /** `pieces` is the list that it was last given, but longer, or else another. */
  show(pieces, isWhole) {
    if (pieces !== this.#pieces) {
      [this.#pieces, this.#characters, this.#pieceAt, this.#blocks] = [pieces, [], [], []];
      this.#taken = this.#parsedTo = 0;
      this.#pending.replaceChildren();
      this.#root.replaceChildren(this.#tail);
    }
    const isNews = pieces.length > this.#taken || isWhole !== this.#isWhole;
    for (const piece of pieces.slice(this.#taken)) {
      for (const character of piece.text) {
        this.#characters.push(character);
        this.#pieceAt.push(piece);
      }
      this.#pending.append(this.#span(piece.text, piece));
    }
    [this.#taken, this.#isWhole] = [pieces.length, isWhole];
    if (isNews || this.#parsedTo < this.#characters.length) this.#parse();
  }

  async #parse() {
    this.#wanted = this.#characters.length > 0;
    if (this.#working) return;
    for (this.#working = true; this.#wanted; ) {
      [this.#wanted, this.#root.ariaBusy] = [false, true];
      const kept = this.#isWhole ? 0 : Math.max(0, this.#blocks.length - OPEN_BLOCKS);
      const [pieces, from, to] = [this.#pieces, kept && this.#blocks[kept].start, this.#characters.length];
      const tree = await parsed(this.#characters.slice(from).join(""));
      if (tree && pieces === this.#pieces) this.#replace(kept, tree.blocks, from, to);
      if (!this.#isWhole) await new Promise((resolve) => setTimeout(resolve, EVERY_MS));
    }
    this.#working = this.#root.ariaBusy = false;
  }

  /** A block that has not changed stays, and so does what the reader has selected in it. */
  #replace(kept, blocks, from, to) {
    const former = this.#blocks.splice(kept);
    for (const [n, block] of blocks.entries()) {
      const [start, shape] = [from + block.start, shapeOf(block, from)];
      const node = former[n]?.shape === shape ? former[n].node : this.#build(block, from);
      if (node !== former[n]?.node) former[n] ? former[n].node.replaceWith(node) : this.#root.append(node);
      this.#blocks.push({ start, shape, node });
    }
    former.slice(blocks.length).forEach(({ node }) => node.remove());
    const after = this.#characters.slice(to).join("");
    const gap = this.#isWhole ? "" : this.#characters.slice(from, to).join("").match(/(?<!\s)\s*$/)[0];
    const holder = [...(this.#blocks.at(-1)?.node.querySelectorAll("p, code.block, td, th") ?? [])].at(-1);
    const place = holder ?? this.#blocks.at(-1)?.node ?? this.#root;
    this.#pending.replaceChildren(place.matches("code") ? "" : gap, ...this.#leaf(after, to));
    place.append(this.#tail);
    this.#parsedTo = to;
  }

  #build(node, from) {
    if ("text" in node) return element("span", "", ...this.#leaf(node.text, from + node.at));
    const children = node.children.flatMap((child) =>
      "text" in child ? this.#leaf(child.text, from + child.at) : this.#build(child, from),
    );
    if (node.tag === "pre") return codeBlock(node, children);
    if (node.tag === "a") return link(node.href, children);
    const made = element(TAGS.test(node.tag) ? node.tag : "span", node.kind, ...children);
    if (node.align) made.style.textAlign = node.align;
    if ("first" in node) made.start = node.first;
    return node.tag === "table" ? element("div", "wide", made) : made;
  }

  #leaf(text, at) {
    const runs = [];
    for (const character of text) {
      const piece = this.#pieceAt[at++];
      if (!runs.length || runs.at(-1).piece !== piece) runs.push({ piece, text: "" });
      runs.at(-1).text += character;
    }
    return runs.map((run) => (run.piece ? this.#span(run.text, run.piece) : run.text));
  }
}

let queue = Promise.resolve(); // a long chat has many answers, and the server few turns for them
const parsed = (text) => (queue = queue.then(() => post("page/markdown", { text })).catch(() => null));

const shapeOf = (block, from) =>
  JSON.stringify(block, (name, value) => (name === "at" || name === "start" ? from + value : value));

const textOf = (node) => node.text ?? node.children.map(textOf).join("");

function codeBlock(node, children) {
  const copy = copier(element("button", "", "Copy code"), () => textOf(node).replace(/\n$/, ""));
  const caption = element("figcaption", "", element("span", "", node.language), copy);
  return element("figure", "", caption, element("pre", "", element("code", "block", ...children)));
}

/** Its address shows on hover, and nothing is fetched before a click. */
function link(href, children) {
  if (!ADDRESS.test(href)) return element("span", "", ...children);
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(element("a", "", ...children), attributes);
}
