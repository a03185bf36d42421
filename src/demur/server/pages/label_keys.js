// Letters always type a name, so that a name is never taken for commands.
const press = (id) => () => $(`#${id}`).hidden || $(`#${id}`).click();
const KEYS = {
  "-": press("refuse"), Delete: press("clear"), Backspace: press("clear"), "*": press("all"), "+": press("enlarge"),
  ",": press("back"), ".": press("skip"), "?": press("show-keys"), F2: press("rename"),
  "[": () => turnView(-1), "]": () => turnView(1), "/": () => $("#name").focus(),
  ArrowLeft: () => move(-1), ArrowRight: () => move(1), ArrowUp: () => move(-columns()), ArrowDown: () => move(columns()),
};
const WITH_CONTROL = { z: press("undo"), Z: press("redo"), y: press("redo"), s: press("save") };
const WHILE_TYPING = { Escape: () => (stopTyping(), drawControls()), F2: KEYS.F2, ArrowUp: () => move(0) };

const columns = () => getComputedStyle($("#images")).gridTemplateColumns.split(" ").length;

function move(step) {
  const all = boxes(), now = all.indexOf(document.activeElement);
  const box = now < 0 ? all[0] : all[now + step];
  box?.focus({ preventScroll: true });
  box?.parentElement.scrollIntoView({ block: "nearest" });
}

function completion() {
  const typed = $("#name").value.toLowerCase(), names = state.classes.map((one) => one.name);
  const isWhole = !typed || names.some((name) => name.toLowerCase() === typed);
  const found = !isWhole && names.find((name) => name.toLowerCase().startsWith(typed));
  return found && (() => ($("#name").value = found, drawControls()));
}

function actionFor({ key, target, ctrlKey, metaKey, altKey, shiftKey }) {
  const isTyping = target === $("#name");
  if ((ctrlKey || metaKey) && !altKey) {  // AltGr comes as Ctrl with Alt
    return !(isTyping && target.value && key !== "s") && WITH_CONTROL[shiftKey ? key.toUpperCase() : key.toLowerCase()];
  }
  if (isTyping) return key === "Tab" && !shiftKey ? completion() : WHILE_TYPING[key];
  if (altKey && key.length > 1) return undefined;  // the browser's own
  if (key === "Enter") return !target.closest("button") && press("give");
  const named = [...classKeys()].find(([, own]) => own === key);
  if (named) return () => give({ name: named[0] });
  if (!KEYS[key] && /^[\p{L}\p{N}]$|^Process$|^Dead$/u.test(key)) $("#name").focus();  // it lands there
  return KEYS[key];
}

addEventListener("keydown", (event) => {
  if (!state || event.isComposing || $("dialog[open]")) return;
  // A key that is held down must not label group after group.
  if (event.repeat && event.key === "Enter") return event.preventDefault();
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});
