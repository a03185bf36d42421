const byId = (id) => document.getElementById(id);
const [drop, results, filter] = ["drop", "results", "filter"].map(byId);
const PATIENCE = 30_000; // ms, and a second more for each 200 kB
const BORDERLINE = 0.1; // a p-value less than this far above the false-alarm rate
const HIDDEN_IN_A_FOLDER = /\/(\.|(thumbs\.db|desktop\.ini)$)/i;
const KINDS = {
  known: "named", borderline: "borderline", unsure: "unsure", unknown: "unknown",
  error: "unreadable", failed: "not sent", waiting: "waiting",
};
const waiting = [];
const shown = new Map(); // from each card to its name, its description and the server's row
let isSending = false;
let model;

class ServerTrouble extends Error {
  constructor(verdict, detail) {
    super(detail);
    this.verdict = verdict;
  }
}

async function ask(route, options) {
  let reply;
  try {
    reply = await call(route, options);
  } catch ({ name }) {
    if (name === "TimeoutError") throw new ServerTrouble("No answer", "The server took too long.");
    throw new ServerTrouble("No connection", "The server has stopped, or the network is down.");
  }
  const { status, text } = reply;
  if (status === 413) return { predictions: [{ error: "it is larger than this server takes" }] };
  if (status === 401) throw new ServerTrouble("No key", "The server needs its key.");
  if (status === 503) throw new ServerTrouble("Server busy", "It has too much to do.");
  if (status !== 200) throw new ServerTrouble("Server error", `It answered with status ${status}.`);
  try {
    return JSON.parse(text);
  } catch {
    throw new ServerTrouble("Server error", "The reply is not demur's. A proxy may be in the way.");
  }
}

async function readModel() {
  model = await ask("health");
  const { classes } = model;
  const more = classes.length > 30 ? ` and ${classes.length - 30} more` : "";
  byId("classes").textContent = `Knows: ${classes.slice(0, 30).join(", ")}${more}`;
}

async function predict(file) {
  const body = new FormData();
  try {
    body.append("files", new Blob([await file.arrayBuffer()]), file.name);
  } catch {
    return { error: "the browser cannot open it" };
  }
  const options = { method: "POST", body, patience: PATIENCE + file.size / 200 };
  return (await ask("predict?pictures=true", options)).predictions[0];
}

function describe(row) {
  if (row.error) return ["error", "Could not read it", row.error];
  const hasOneClass = model.classes.length === 1;
  const unusual = `More unusual than ${Math.min(99, Math.round(100 * (1 - row.p_value)))}% of known images.`;
  if (row.unknown) return ["unknown", "Unknown", hasOneClass ? unusual : `${unusual} Nearest: ${row.best_guess}.`];
  if (row.unsure) {
    const choice = (row.label_set ?? [row.best_guess]).join(" or ");
    return ["unsure", "Unsure", `Perhaps ${choice}. A person should look.`];
  }
  const steps = [[0.95, "Very likely"], [0.7, "Likely"], [-1, "Perhaps"]];
  const [, likely] = steps.find(([least]) => row.confidence > least);
  const others = row.label_set?.slice(1).join(" or ");
  const choice = hasOneClass ? "" : `${likely} this class${others ? `, or else ${others}` : ""}. `;
  if (row.p_value < model.false_alarm + BORDERLINE) {
    return ["borderline", `${row.label} (borderline)`, choice + unusual];
  }
  return ["known", row.label, `${choice}It looks like the known images.`];
}

function newCard(name) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  card.querySelector(".name").textContent = name;
  card.querySelector(".frame").addEventListener("click", () => {
    const parts = card.querySelectorAll("img, strong, small");
    byId("large").querySelector("div").replaceChildren(...[...parts].map((one) => one.cloneNode(true)));
    byId("large").showModal();
  });
  return card;
}

function show(card, [kind, verdict, detail = ""], row) {
  shown.set(card, { name: card.querySelector(".name").textContent, words: [kind, verdict, detail], row });
  card.className = kind;
  card.querySelector("strong").textContent = verdict;
  card.querySelector(".detail").textContent = detail;
  const frame = card.querySelector(".frame");
  for (const [className, src] of [["picture", row?.plain_picture ?? row?.picture], ["heat", row?.plain_picture && row.picture]]) {
    if (src) frame.append(Object.assign(new Image(), { className, src, alt: "" }));
  }
  frame.disabled = !row?.picture;
}

function update() {
  const counts = {};
  for (const [card, { words: [kind] }] of shown) {
    counts[kind] = (counts[kind] ?? 0) + 1;
    card.hidden = Boolean(filter.value) && filter.value !== kind;
  }
  const parts = Object.keys(KINDS).filter((kind) => counts[kind]).map((kind) => `${counts[kind]} ${KINDS[kind]}`);
  byId("count").textContent = `${shown.size} ${shown.size === 1 ? "image" : "images"}: ${parts.join(", ")}`;
  byId("tools").hidden = !shown.size;
  byId("retry").hidden = !(counts.failed > 1);
  byId("heat").hidden = !results.querySelector(".heat");
}

// An image without an answer keeps its place, so that it is not taken for one that passed.
function outcomes() {
  const unanswered = { words: ["error", "No answer", "Choose the file again."], row: { error: "it got no answer" } };
  return [...results.children].map((card) => shown.get(card)).map((one) => (one.row ? one : { ...one, ...unanswered }));
}

// For a reload of this tab. Where the pictures do not fit in its storage, the rest is kept.
function keep() {
  const withoutPictures = (name, value) => (name.endsWith("picture") ? undefined : value);
  for (const leavingOut of [undefined, withoutPictures]) {
    try {
      return sessionStorage.setItem("results", JSON.stringify(outcomes(), leavingOut));
    } catch {
      sessionStorage.removeItem("results");
    }
  }
}

function save() {
  const columns = ["path", "label", "best_guess", "confidence", "score", "p_value", "unknown", "error"];
  const rows = outcomes().map(({ name, row }) => ({ ...row, path: name }));
  columns.push(...["unsure", "label_set"].filter((name) => rows.some((row) => name in row)));
  const cell = (value) => {
    if (typeof value === "number") return value;
    const text = Array.isArray(value) ? JSON.stringify(value) : String(value ?? "");
    // A spreadsheet would take such a start for a formula.
    return `"${text.replace(/^(?=[=+\-@\t\r])/, "'").replaceAll('"', '""')}"`;
  };
  const lines = [columns, ...rows.map((row) => columns.map((name) => cell(row[name])))];
  const file = new Blob(["\ufeff", ...lines.map((line) => `${line.join(",")}\r\n`)], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "predictions.csv" }).click();
}

async function sendWaiting() {
  update();
  if (isSending) return;
  isSending = true;
  try {
    await readModel(); // the server may have been started again with another
    while (waiting.length) {
      const next = waiting[0];
      const row = await predict(next.file);
      if (waiting[0] !== next) continue; // cleared meanwhile
      show(waiting.shift().card, describe(row), row);
      update();
    }
  } catch (trouble) { // the files behind it would fare no better
    const words = ["failed", trouble.verdict ?? "Server error", trouble.message];
    for (const { card } of waiting.splice(0)) show(card, words);
    update();
  }
  isSending = false;
}

function add(files) {
  const cards = files.filter(({ name }) => !HIDDEN_IN_A_FOLDER.test(name)).map(({ file, name }) => {
    const card = newCard(name);
    const enqueue = () => {
      show(card, ["waiting", "Waiting…"]);
      waiting.push({ file, card });
    };
    card.querySelector(".again").addEventListener("click", () => {
      card.focus({ preventScroll: true }); // its button is about to be hidden
      enqueue();
      sendWaiting();
    });
    enqueue();
    return card;
  });
  results.prepend(...cards);
  sendWaiting();
}

const byName = (a, b) => a.name.localeCompare(b.name, undefined, { numeric: true });

async function filesIn(entry) {
  const read = (owner, method) => new Promise((done, fail) => owner[method](done, fail));
  if (entry.isFile) return [{ file: await read(entry, "file"), name: entry.fullPath.slice(1) }];
  const [reader, entries] = [entry.createReader(), []];
  for (let some; (some = await read(reader, "readEntries")).length;) entries.push(...some);
  return (await Promise.all(entries.sort(byName).map(filesIn))).flat();
}

for (const picker of drop.querySelectorAll("input")) {
  picker.addEventListener("change", () => {
    const files = [...picker.files].map((file) => ({ file, name: file.webkitRelativePath || file.name }));
    add(picker.webkitdirectory ? files.sort(byName) : files);
    picker.value = "";
  });
}
byId("retry").addEventListener("click", () => {
  for (const button of results.querySelectorAll(".failed .again")) button.click();
  byId("count").focus();
});
byId("clear").addEventListener("click", () => {
  waiting.length = 0;
  shown.clear();
  results.replaceChildren();
  filter.value = "";
  update();
  keep();
  byId("files").focus();
});
byId("save").addEventListener("click", save);
byId("show-heat").addEventListener("change", ({ target }) => document.body.classList.toggle("no-heat", !target.checked));
filter.append(new Option("all", ""), ...Object.entries(KINDS).map(([kind, word]) => new Option(word, kind)));
filter.addEventListener("change", update);
addEventListener("pagehide", keep);
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  drop.classList.add("over");
});
document.addEventListener("dragleave", () => drop.classList.remove("over"));
document.addEventListener("drop", async (event) => {
  event.preventDefault();
  drop.classList.remove("over");
  const dropped = [...event.dataTransfer.items].filter(({ kind }) => kind === "file").map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? filesIn(entry) : [{ file, name: file.name }];
  });
  add((await Promise.all(dropped)).flat());
});

for (const { name, words, row } of JSON.parse(sessionStorage.getItem("results") ?? "[]")) {
  show(results.appendChild(newCard(name)), words, row);
}
sendWaiting();
