// What the buttons and the keys do.
let aside;  // images that are shown in place of the view's group: { images, title, note }
const strays = new Map();  // for an image's number, the name from which it was unticked
let queue = Promise.resolve(), underWay = 0, lost = false, hasBegun = false;

async function ask(route, content) {
  const body = content && new Blob([JSON.stringify(content)], { type: "application/json" });
  const reply = await call(route, { method: body ? "POST" : "GET", body }).catch(() => {
    throw new Error("The server does not answer. Every label that it confirmed is on disk.");
  });
  if (reply.status < 300) return JSON.parse(reply.text);
  const detail = reply.text.startsWith("{") && JSON.parse(reply.text).detail;
  throw new Error(typeof detail === "string" ? detail : `The server answered ${reply.status}.`);
}

const send = (route, content = {}) => ask(`${state.listing}/${route}`, content);

// With `keepGroup`, the images stay as they are under the person's eyes. Only the very first group
// gives way to better ones, while nobody has touched the page and no key could name it.
async function load({ view = state?.view, at = state?.at ?? 0, keepGroup = false } = {}) {
  const query = new URLSearchParams([["at", at], ...(aside?.images ?? []).map((one) => ["image", one])]);
  if (view) query.set("view", view);
  const next = await ask(`state?${query}`);
  if (state && next.listing !== state.listing) return location.reload();
  if (next.error && next.error !== state?.error) setText("#problem", next.error);
  const isKept = keepGroup && state?.group && (hasBegun || state.classes.length);
  state = isKept ? { ...next, group: state.group, at: state.at, groups: state.groups } : next;
  if (state.group?.images.every(isStray)) state.group.suggestion = null;
  draw();
}

// One at a time. An action is dropped while another is under way, since it would meet images
// that the person has not seen.
function act(work) {
  if (underWay++) return void underWay--;
  document.body.ariaBusy = true;
  queue = queue.then(() => setText("#problem", "")).then(work)
    .catch((error) => setText("#problem", error.message))
    .finally(() => (underWay--, document.body.ariaBusy = false));
}

function poll() {
  queue = queue.then(async () => {
    if (state && !state.busy && !lost) return;
    await load({ keepGroup: true });
    if (lost) setText("#problem", state.error);
    lost = false;
  }).catch((error) => (lost = true, setText("#problem", error.message)))
    .finally(() => setTimeout(poll, 700));
}

function give(change) {
  const images = ticked(), left = state.group?.label === null ? ticked(false) : [];
  if (images.length) act(async () => {
    const { label } = await send("label", { images, ...change });
    const what = label === null ? "Removed the label of" : label === REFUSED ? "Marked to refuse:" : `Named ${label}:`;
    setText("#said", `${what} ${count(images.length, "image")}.`);
    left.forEach((number) => strays.set(number, label));
    aside = left.length ? { images: left, title: "The ones that you unticked", note: "Name them too, or skip them." } : undefined;
    stopTyping();
    await load();
  });
}

function rename() {
  const old = state.group?.label, name = $("#name").value.trim();
  if (old && !name) setText("#said", `Type a new name for ${old}, then rename.`), $("#name").focus();
  if (old && name) act(async () => {
    setText("#said", `Renamed ${old} to ${(await send("rename", { old, new: name })).label}.`);
    stopTyping();
    await load();
  });
}

function stopTyping() {
  $("#name").value = "";
  boxes()[0]?.focus({ preventScroll: true });
}

const MOST_ASIDE = 48;
const travel = (route, word) => act(async () => {
  const { images } = await send(route);
  if (!images.length) return;
  setText("#said", `${word} for ${count(images.length, "image")}.`);
  aside = { images: images.slice(0, MOST_ASIDE), title: word, note: "These are the images that changed." };
  await load();
});

const turn = (step) => act(async () => {
  let at = state.at + (aside ? 0 : step);
  if (at >= state.groups && state.view === "next") await send("pass"), at = 0;
  aside = undefined;
  await load({ at });
});

const openView = (view) => act(() => (aside = undefined, load({ view, at: 0 })));

function turnView(step) {
  const views = Object.keys(state.views);
  openView(views.at((views.indexOf(state.view) + step) % views.length));
}

const save = () => act(async () => {
  await send("save");
  state.error = "";
  await load({ keepGroup: true });
});

function tickAll() {
  const wanted = !ticked().length;
  boxes().forEach((box) => (box.checked = wanted));
  drawControls();
}

let lastBox;
function enlarge() {
  const box = lastBox?.isConnected ? lastBox : boxes()[0];
  if (!box) return;
  $("#large img").src = box.parentElement.querySelector("img").src;
  showPicture($("#large img"), box.value, true);
  setText("#large p", box.parentElement.title);
  $("#large").showModal();
}

const CLICKS = {
  undo: () => travel("undo", "Undone"), redo: () => travel("redo", "Redone"),
  save, rename, enlarge, all: tickAll, back: () => turn(-1), skip: () => turn(1),
  refuse: () => give({ refuse: true }), clear: () => give({}), "show-keys": () => $("#keys").showModal(),
};
for (const [id, action] of Object.entries(CLICKS)) $(`#${id}`).onclick = () => state && action();
$("#views").onclick = ({ target }) => target.closest("button") && openView(target.closest("button").value);
$("#classes").onclick = ({ target }) => target.closest("button") && give({ name: target.closest("button").value });
$("#naming").onsubmit = (event) => (event.preventDefault(), nameToGive() && give({ name: nameToGive() }));
$("#name").oninput = $("#images").onchange = () => state && drawControls();
$("#images").addEventListener("focusin", ({ target }) => (lastBox = target));
// After a click, Enter and Space must mean what they did before it, and not that button again.
addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
// The second click of a double click would label the next group, unseen.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("#classes, #give, #refuse, #clear")) event.preventDefault(), event.stopPropagation();
}, { capture: true });
for (const kind of ["keydown", "pointerdown"]) addEventListener(kind, () => (hasBegun = true));
poll();
