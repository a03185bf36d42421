// Drawing the server's state. Users' text goes in as text alone.
const $ = (selector) => document.querySelector(selector);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const REFUSED = "";
const UNTIL_A_MODEL = "Once two classes have labels, ";
const VIEWS = {
  review: ["Review", "There is nothing new to name. Correct the model's answers under Unsure and Answers, then save."],
  next: ["Label next", "Every image has a label. Look under Check, then save the model."],
  unsure: ["Unsure", `${UNTIL_A_MODEL}this shows the unlabelled images that the model doubts most.`],
  guesses: ["Answers", `${UNTIL_A_MODEL}this shows what the model takes the unlabelled images for.`],
  mislabelled: ["Check", "No label looks wrong."],
  labelled: ["Labelled", "No image has a label yet."],
};
let state;

const boxes = () => [...document.querySelectorAll("#images input")];
const ticked = (wanted = true) => boxes().filter((box) => box.checked === wanted).map((box) => Number(box.value));
const isStray = ({ number }) => strays.get(number) === state.group.suggestion;
const nameToGive = () => $("#name").value.trim() || state?.group?.suggestion || "";

function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;  // or it is read aloud again
}

function draw() {
  drawFigures();
  drawButtons($("#views"), Object.entries(state.views).map(([view, images]) => ({
    value: view, text: VIEWS[view][0], number: view === "next" ? "" : images || "", current: view === state.view,
  })));
  const keys = classKeys();
  drawButtons($("#classes"), state.classes.map(({ name, count }) => ({
    value: name, text: name, number: count || "", key: keys.get(name),
  })));
  drawGroup();
  drawControls();
  if ($("#views").dataset.view !== state.view) $("[aria-current=true]").scrollIntoView({ block: "nearest", inline: "center" });
  $("#views").dataset.view = state.view;
}

// A class that is called by a digit has that key. The others take what is left, in order.
function classKeys() {
  const names = state.classes.map((one) => one.name);
  const free = [..."1234567890"].filter((digit) => !names.includes(digit));
  const areNumbers = names.every((name) => /^\d+$/.test(name));  // then a free digit starts a name
  return new Map(names.map((name) => [name, /^\d$/.test(name) ? name : areNumbers ? undefined : free.shift()]));
}

function drawFigures() {
  const { images, labelled, refused, unreadable, accuracy, tested, done } = state;
  setText("#folder", state.folder);
  setText("#figures", [
    `${labelled.toLocaleString("en")} of ${count(images, "image")} labelled`,
    refused && `${refused} to refuse`,
    unreadable && `${unreadable} unreadable`,
    accuracy !== null && `accuracy ${percent(accuracy)} on ${count(tested, "held-out label")}`,
  ].filter(Boolean).join(" · "));
  $("#reading").hidden = done === images || !state.busy;
  Object.assign($("#reading progress"), { max: images, value: done });
  const left = state.time_left ? `, about ${state.time_left} left` : "";
  setText("#reading span", `Read ${done.toLocaleString("en")} of ${count(images, "image")}${left}.` +
    (done ? " You can label these meanwhile." : ""));
  setText("#saved", state.saving ? `Fitting ${state.output}. You can go on labelling.` : state.saved ?? "");
  setText("#verdict", state.view === "review" ? state.review?.join(" ") ?? "" : "");
  setText("#table", `Every label is written at once to ${state.table}.`);
}

// Buttons are kept and not made anew, so that none loses the focus or a click.
function drawButtons(row, wanted) {
  while (row.children.length > wanted.length) row.lastChild.remove();
  wanted.forEach(({ value, text, number, key, current }, index) => {
    const button = row.children[index] ?? row.appendChild(document.createElement("button"));
    if (!button.children.length) button.innerHTML = '<kbd></kbd> <bdi></bdi> <span class="count"></span>';
    Object.assign(button, { type: "button", value, ariaCurrent: current ?? null });
    [key ?? "", text, number.toLocaleString("en")].forEach((part, place) => {
      if (button.children[place].textContent !== part) button.children[place].textContent = part;
    });
  });
}

function drawGroup() {
  const { group } = state, images = group?.images ?? [];
  const isWaiting = state.busy && (state.view === "review" ? !state.review : state.done < state.images);
  const waiting = state.view === "review" ? "The review starts once every image is read." : "Reading the images…";
  setText("#empty", group ? "" : isWaiting ? waiting : VIEWS[state.view][1]);
  $("#heading").hidden = !group;
  setText("#title", aside?.title ?? group?.title ?? "");
  setText("#place", aside ? "" : `${state.at + 1} of ${state.groups}`);
  setText("#note", aside?.note ?? group?.note ?? "");
  const shown = `${state.view} ${aside?.title} ${images.map((image) => image.number)}`;
  if (shown !== $("#images").dataset.shown) {
    $("#images").dataset.shown = shown;
    $("#images").replaceChildren(...images.map(tile));
    if (document.activeElement === document.body) boxes()[0]?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  images.forEach((image, index) => ($("#images").children[index].lastElementChild.textContent = caption(image)));
}

function caption({ label, guess, confidence }) {
  if (label === REFUSED) return "to refuse";
  if (label === null && state.view === "review") return "unknown";
  return label ?? (guess === null ? "" : `${guess}? ${percent(confidence)}`);
}

function tile(image) {
  const made = $("#tile").content.firstElementChild.cloneNode(true);
  Object.assign(made.querySelector("input"), {
    value: image.number, ariaLabel: image.name, checked: state.group.label === null && !isStray(image),
  });
  made.title = image.name;
  showPicture(made.querySelector("img"), image.number, false);
  return made;
}

// By `call`, since an <img> cannot send the server's key. Few at a time, so that a label never
// waits for a connection.
const pictureQueues = Array.from({ length: 3 }, () => Promise.resolve());

function showPicture(img, number, large) {
  img.dataset.number = number;
  pictureQueues.push(pictureQueues.shift().then(async () => {
    if (!img.isConnected) return;
    const { picture } = await ask(`${state.listing}/pictures/${number}?large=${large}`);
    if (img.dataset.number === String(number)) img.src = picture;
  }).catch((error) => img.parentElement.append(img.isConnected && !large ? error.message : "")));
}

function drawControls() {
  const chosen = ticked().length, name = nameToGive();
  $("#undo").disabled = !state.can_undo;
  $("#redo").disabled = !state.can_redo;
  $("#save").disabled = state.saving || !(state.labelled + state.refused);
  $("#back").disabled = !state.at && !aside;
  $("#skip").disabled = state.at + 1 >= state.groups && state.view !== "next" && !aside;
  setText("#all span", chosen ? "Untick all" : "Tick all");
  setText("#give span", name ? `${name} × ${chosen}` : `Name ${chosen}`);
  $("#give").disabled = !chosen || !name;
  for (const button of [$("#refuse"), $("#clear"), ...$("#classes").children]) button.disabled = !chosen;
  $("#clear").hidden = !state.group?.images.some((image) => image.label !== null);
  $("#rename").hidden = !state.group?.label;
}
