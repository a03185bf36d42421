// Calls to the server, for every page. If the server wants a key, the page asks for it.
let askingForKey;

function askForKey(wasWrong) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.id = "key";
  dialog.innerHTML = `<form method="dialog">
    <p role="alert">${wasWrong ? "That key is not the server's." : "This server needs its key."}</p>
    <label>Key <input type="password" required pattern="\\s*[!-~]+\\s*" autocomplete="off"></label>
    <button value="send">Continue</button></form>`;
  dialog.showModal();
  return new Promise((done) => dialog.addEventListener("close", () => {
    if (dialog.returnValue) sessionStorage.setItem("key", dialog.querySelector("input").value.trim());
    dialog.remove();
    askingForKey = undefined;
    done(Boolean(dialog.returnValue));
  }));
}

// The status and the text of the reply. Throws a TimeoutError after `patience` milliseconds.
async function call(route, { method = "GET", body, patience = 30_000 } = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const stop = new AbortController();
    const timer = setTimeout(() => stop.abort(new DOMException("", "TimeoutError")), patience);
    let reply;
    try {
      const response = await fetch(route, { method, body, headers, signal: stop.signal });
      reply = { status: response.status, text: await response.text() };
    } finally {
      clearTimeout(timer);
    }
    if (reply.status !== 401) return reply;
    const isNewKey = key !== sessionStorage.getItem("key");
    if (!isNewKey && !(await (askingForKey ??= askForKey(Boolean(key))))) return reply;
  }
}
