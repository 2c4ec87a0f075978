// The server's errors are for programmers and administrators. These are for whoever chats.

const ASK = "Ask whoever runs the server.";
const BY_STATUS = {
  401: "The server needs its key. Reload the page to enter it.",
  403: `The server does not accept the address of this page. ${ASK}`,
  413: "This is too large to send. Shorten it, remove a picture, or start a new chat.",
};
const BY_CAUSE = [
  [/cannot see images/, "This model cannot see pictures. Choose one that can, or remove them."],
  [/^model '.*' not found/, "That model is not on the server any more. Choose another."],
  [/tokens.*context/, "This is too long for the model. Shorten it, or start a new chat."],
  [/is shutting down/, "The server is shutting down."],
  [/is busy/, "The server is busy. Try again in a moment."],
];
const JARGON = /`|\s--\w|\/api\/|\b[a-z]+_[a-z]+\b|\b[A-Z]+_[A-Z]+\b|\w=[\s.,]/;

export function inPlainWords(message, status) {
  const known = BY_STATUS[status] ?? BY_CAUSE.find(([cause]) => cause.test(message))?.[1];
  if (known) return known;
  if (typeof message !== "string") return `The server failed with status ${status}. ${ASK}`;
  const [cause, ...advice] = message.split(/(?<=\.)\s+(?=[A-Z`])/);
  const useful = advice.filter((sentence) => !JARGON.test(sentence));
  return [cause, ...(useful.length || !advice.length ? useful : [ASK])].join(" ");
}
