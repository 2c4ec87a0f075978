// One chat's tree of turns, and the path through it that is shown and sent.
//
// A turn is {id, chat, parent, created, question, images, request, answer}.

import { newId, readChat, readTurns } from "./library.js";

export class Conversation {
  leaf = null;
  turns = new Map();

  constructor(id = newId()) {
    this.id = id;
  }

  static async read(id) {
    const [chat, turns] = await Promise.all([readChat(id), readTurns(id)]);
    if (!chat) return null;
    const conversation = new Conversation(id);
    for (const turn of turns) conversation.turns.set(turn.id, turn);
    conversation.goThrough(conversation.turns.has(chat.leaf) ? chat.leaf : null);
    return conversation;
  }

  /** From the first turn to `id`. */
  path(id = this.leaf) {
    const turns = [];
    for (let turn; (turn = this.turns.get(id)); id = turn.parent) turns.unshift(turn);
    return turns;
  }

  /** The oldest first. */
  children(parent) {
    const own = [...this.turns.values()].filter((turn) => turn.parent === parent);
    return own.sort((a, b) => a.created - b.created);
  }

  /** Shows this turn, and after it the latest of each that follow. */
  goThrough(id) {
    for (let next; (next = this.children(id).at(-1)); ) id = next.id;
    this.leaf = id;
  }

  add(parent, fields) {
    const turn = { id: newId(), chat: this.id, parent, created: Date.now(), ...fields };
    this.turns.set(turn.id, turn);
    this.leaf = turn.id;
    return turn;
  }

  /** What the model reads to answer `turn`. A question that got no answer joins the next, since
   * many templates insist that roles alternate. */
  messagesFor(turn) {
    const messages = [];
    for (const { id, question, images, answer } of this.path(turn.id)) {
      const open = messages.at(-1)?.role === "user" ? messages.pop() : {};
      const content = [open.content, question].filter(Boolean).join("\n\n");
      const all = [...(open.images ?? []), ...images.map((url) => url.split(",")[1])];
      messages.push({ role: "user", content, ...(all.length && { images: all }) });
      if (id !== turn.id && answer.content) messages.push({ role: "assistant", content: answer.content });
    }
    return messages;
  }
}
