"use strict";
{
  const dialog = document.getElementById("larger");
  const [path, copy] = ["path", "copy"].map((id) => document.getElementById(id));
  const label = copy.textContent;

  for (const button of document.querySelectorAll(".picture button")) {
    button.addEventListener("click", () => {
      dialog.querySelector("img")?.remove();
      dialog.prepend(button.querySelector("img").cloneNode());
      path.textContent = button.dataset.path;
      copy.textContent = label;
      dialog.showModal();
    });
  }
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
  copy.addEventListener("click", async () => {
    getSelection().selectAllChildren(path);
    try {
      await navigator.clipboard.writeText(path.textContent);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected: press Ctrl-C";
    }
  });
}
