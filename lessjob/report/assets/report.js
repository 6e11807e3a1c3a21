// The method switch and the table of rows. Rows' text enters the page through `element` alone, as text.
"use strict";

const PAGE = 25;
const SCORE_COLUMNS = 5;
const GIST = 160;
const LEAD = 30; // characters shown before a passage
const CONTROLS = ["method", "end", "rule", "search"];

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const searchable = [];
const explanations = new Map(
  [...document.querySelectorAll("[data-why]")].map((why) => [`${why.dataset.why} ${why.dataset.column}`, why]),
);
let showMore;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const number = (value) => value.toLocaleString("en");
const score = (value) => value.toFixed(2).replace("-", "−");

function matches(index, words) {
  const row = data.rows[index];
  searchable[index] ??= folded([row.id, row.trait ?? "", ...row.turns.map(([, text]) => text)].join("\n"));
  return words.every((word) => searchable[index].includes(word));
}

// A turn's text, with the passage marked if it is the model's turn and holds it.
function marked(role, text, passage) {
  const at = passage && role !== "user" && role !== "system" ? text.indexOf(passage) : -1;
  if (at < 0) return [text];
  return [text.slice(0, at), element("mark", "", passage), text.slice(at + passage.length)];
}

function gist(row, passage) {
  const lastOf = (role) => row.turns.findLast((turn) => turn[0] === role);
  const holder = passage && row.turns.find(([role, text]) => marked(role, text, passage).length > 1);
  const turns = [lastOf("user"), holder || (lastOf("assistant") ?? row.turns.at(-1))].filter(Boolean);
  return turns.map(([role, text]) => {
    const from = holder && text === holder[1] ? Math.max(0, text.indexOf(passage) - LEAD) : 0;
    const shown = (from ? "…" : "") + text.slice(from, from + GIST);
    return element("div", role === "user" ? "asked" : "said", ...marked(role, shown, passage));
  });
}

function renderLabels(index, column, explanation, view) {
  const row = data.rows[index];
  const tags = [element("code", "", row.id)];
  const addTag = (text, style = "") => tags.push(element("span", `tag ${style}`, text));
  if (row.trait) addTag(row.trait);
  if (row.unwanted) addTag("labelled false: score negated");
  if (explanation) addTag("open to see why", "why-tag");
  if (row.warmup) addTag("warmup");
  if (row.linked) addTag(`selected with ${number(row.linked)} more: copies or group`);
  if (row.duplicate) {
    const kind = row.duplicate.set === "heldout" ? "held-out row" : "target";
    addTag(`repeats ${kind} ${row.duplicate.id}: not selected for training`, "warning");
  }
  if (view.method.partiallyRead.includes(index)) addTag("read only up to maxSeqLen", "warning");
  const subtaskRanks = view.method.ranks[`subtask:${data.subtasks[column]}`] ?? view.method.ranks.max;
  if (view.method.matchCounts && subtaskRanks[index] >= view.method.matchCounts[column]) addTag("no match", "warning");
  return element("div", "labels", ...tags, element("span", "", `${number(row.tokens)} supervised tokens`));
}

// The stored explanation for this subtask, or else the command that computes it.
function renderExplanation(row, column, explanation, view) {
  if (explanation) return explanation.content.cloneNode(true);
  if (!view.method.explainCommand || view.usesWorstPassage) return "";
  const command = `${view.method.explainCommand} ${data.subtaskArguments[column]} ${row.idArguments}`;
  return element("div", "why", element("p", "", "To split this score by token:"), element("pre", "", command));
}

// Allows line breaks after separators, so that a long name wraps between its words.
function renderName(name) {
  return name.split(/(?<=[_./:])/).flatMap((part) => [part, element("wbr")]);
}

function conversation(row, scores, passage) {
  const turns = row.turns.flatMap(([role, text]) => [element("dt", "", role), element("dd", "", ...marked(role, text, passage))]);
  const each = data.subtasks.map((name, column) => `${name}  ${score(scores[column])}`).join("\n");
  return element("dl", "turns", ...turns, element("dt", "", "scores"), element("dd", "", each));
}

function renderRow(index, view) {
  const row = data.rows[index];
  const scores = view.scores[index];
  const lead = view.column < 0 ? view.deciding[view.rule][index] : view.column;
  const passage = view.passages[index]?.[lead];
  // An explanation is of the score by the best passage.
  const explanation = !view.usesWorstPassage && explanations.get(`${row.position} ${view.name} ${lead}`);
  const summary = element("summary", "", renderLabels(index, lead, explanation, view), ...gist(row, passage));
  const details = element("details", "", summary);
  const fill = () => details.append(conversation(row, scores, passage), renderExplanation(row, lead, explanation, view));
  details.addEventListener("toggle", fill, { once: true });
  const cell = (value, column) => {
    const made = element("td", column === lead ? "score lead" : "score", score(value));
    made.dataset.subtask = data.subtasks[column];
    return made;
  };
  const cells =
    scores.length <= SCORE_COLUMNS
      ? scores.map(cell)
      : [element("td", "score", ...renderName(data.subtasks[lead])), cell(scores[lead], lead)];
  const rank = element("td", "rank", number(view.method.ranks[view.rule][index]));
  return element("tr", "", rank, element("td", "text", details), ...cells);
}

// It is drawn once, so that its buttons keep the keyboard's focus.
function header() {
  const heading = (name) => {
    const button = element("button", "", ...renderName(name));
    button.value = `subtask:${name}`;
    button.title = `Rank for ${name}`;
    button.addEventListener("click", () => {
      byId("rule").value = byId("rule").value === button.value ? "balanced" : button.value;
      changed();
    });
    return button;
  };
  const { length } = data.subtasks;
  const names = length > SCORE_COLUMNS ? ["subtask", "score"] : length > 1 ? data.subtasks.map(heading) : ["score"];
  const scores = names.map((name) => element("th", "score", name));
  if (length > SCORE_COLUMNS) scores[0].classList.add("subtask");
  return element("tr", "", element("th", "rank", "rank"), element("th", "", "row"), ...scores);
}

// The rows that match, with an id that is typed in full before all that only look like it.
function search(typed, order) {
  const words = folded(typed).split(/\s+/);
  const isNamed = (index) => data.rows[index].id === typed;
  const found = [...data.rows.keys()].filter((index) => matches(index, words));
  found.sort((a, b) => isNamed(b) - isNamed(a) || order(a) - order(b));
  let scope = `Found ${number(found.length)}`;
  if (data.rows.length < data.size) {
    scope += ` among the ${number(data.rows.length)} top and bottom rows in this page.`;
    if (!found.some(isNamed)) scope += " If that is the id of another pool row, lessjob explain shows it.";
  } else scope += " in the whole pool.";
  return [found, scope];
}

// The indexes of the rows to show, and a sentence that says which they are.
function findRows(view, query) {
  const { method, rule, end } = view;
  const subtasks = view.column < 0 ? data.subtasks : [data.subtasks[view.column]];
  if (subtasks.every((name) => method.unmatched.includes(name))) return [[], "No matches."];
  const listed = method.ends[rule][end];
  if (!query) return [listed, `The ${end} ${number(listed.length)} of ${number(data.size)} rows.`];
  if (!view.usesWorstPassage) return search(query, (index) => (end === "top" ? 1 : -1) * method.ranks[rule][index]);
  // Listed rows keep their order, and the others follow by score.
  const listIndexes = new Map(listed.map((index, listIndex) => [index, listIndex]));
  const getScore = (index) => view.scores[index][view.column < 0 ? view.deciding[rule][index] : view.column];
  return search(query, (index) => (listIndexes.has(index) ? listIndexes.get(index) - 1e9 : getScore(index)));
}

function describeView(view) {
  const sentences = [`Scores are by ${`${view.name} ${view.method.unit}`.trim()}, and ranks count from 0.`];
  if (view.column < 0 && data.subtasks.length > 1) sentences.push("The bold score is for the subtask that decides the row's position.");
  if (view.usesWorstPassage) {
    sentences.push("As in select --bottom, rows are scored and sorted by their worst passage, which is marked. The rank is still by the best passage.");
  } else if (Object.keys(view.passages).length) sentences.push("The passage that a row was scored by is marked.");
  return `${sentences.join(" ")} Open a row to read it.`;
}

function draw() {
  const [name, end, rule, typed] = CONTROLS.map((id) => byId(id).value);
  for (const part of document.querySelectorAll("[data-method]")) part.hidden = part.dataset.method !== name;
  for (const radio of document.querySelectorAll("[name=method]")) radio.checked = radio.value === name;
  for (const button of document.querySelectorAll("#rows th button")) button.ariaPressed = button.value === rule;

  const method = data.methods[name];
  const column = data.subtasks.findIndex((subtask) => rule === `subtask:${subtask}`);
  const usesWorstPassage = end === "bottom" && "bottom" in method.views;
  const view = { name, method, end, rule, column, usesWorstPassage, ...method.views[usesWorstPassage ? "bottom" : "top"] };
  const [found, scope] = findRows(view, typed.trim());

  const body = document.querySelector("#rows tbody");
  showMore = (count) => {
    const next = found.slice(body.rows.length, body.rows.length + count).map((i) => renderRow(i, view));
    body.append(...next);
    byId("more").hidden = body.rows.length === found.length;
    return next;
  };
  body.replaceChildren();
  showMore(PAGE);
  byId("count").textContent = found.length ? `${scope} ${describeView(view)}` : scope;
}

// The address holds the controls' values, so that a reload, the Back button and a link all keep them.
function changed() {
  const values = new URLSearchParams(CONTROLS.map((id) => [id, byId(id).value]));
  history.replaceState(null, "", `#${values}`);
  draw();
}

function restore() {
  for (const [id, value] of new URLSearchParams(location.hash.slice(1))) {
    const options = CONTROLS.includes(id) && (byId(id).options ?? [{ value }]);
    if (options && [...options].some((option) => option.value === value)) byId(id).value = value;
  }
  draw();
}

document.querySelector("#rows thead").append(header());
document.addEventListener("input", ({ target }) => {
  if (target.name === "method") byId("method").value = target.value;
  changed();
});
byId("more").addEventListener("click", () => showMore(4 * PAGE)[0].querySelector("summary").focus());
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault(); // or it would replace the controls' values in the address
    const section = byId(link.hash.slice(1));
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  });
}
window.addEventListener("hashchange", restore);
window.addEventListener("pageshow", restore); // by then a browser has restored the controls' values
