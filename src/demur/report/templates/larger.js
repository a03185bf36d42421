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
      document.getElementById("caption").textContent = button.dataset.caption;
      copy.textContent = label;
      dialog.showModal();
    });
  }
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());

  function copiesOnClick(button, source) {
    button.addEventListener("click", async () => {
      getSelection().selectAllChildren(source);
      try {
        await navigator.clipboard.writeText(source.textContent);
        button.textContent = "Copied";
      } catch {
        button.textContent = "Selected: press Ctrl-C";
      }
    });
  }
  copiesOnClick(copy, path);
  for (const list of document.querySelectorAll(".paths, .command")) {
    copiesOnClick(list.querySelector("button"), list.querySelector("pre"));
  }
  for (const link of document.querySelectorAll(".confusion a")) {
    link.addEventListener("click", () => (document.querySelector(link.hash).open = true));
  }
}
