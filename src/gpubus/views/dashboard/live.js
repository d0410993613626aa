// Asks for the page's parts each second, and swaps in those that changed. The server escapes them.
"use strict";
const headers = { Authorization: "Bearer " + new URLSearchParams(location.search).get("token") };
const byId = (id) => document.getElementById(id);
const shown = {};
let timer, asked = 0, isPressed = false, isCutOff = false;

function say(text) {
  byId("message").textContent = text;
  byId("message").hidden = !text;
}

async function ask(path, fields, method) {
  const response = await fetch(`${path}?${new URLSearchParams(fields)}`, { headers, method });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function isBeingSelected(part) {
  const selection = getSelection();
  return !selection.isCollapsed && part.contains(selection.anchorNode);
}

// Scrolling and focus stay where they were. A log that was at its end follows the end.
function swap(part, html) {
  const isAtEnd = (box) => box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
  const tops = [...part.querySelectorAll(".scroll")].map((box) =>
    box.matches("pre") && isAtEnd(box) ? undefined : box.scrollTop);
  const focusable = () => [...part.querySelectorAll("button, [tabindex]")];
  const focused = focusable().indexOf(document.activeElement);
  part.innerHTML = shown[part.id] = html;
  focusable()[focused]?.focus({ preventScroll: true });
  part.querySelectorAll(".scroll").forEach((box, n) => {
    box.scrollTop = tops[n] ?? (box.matches("pre") ? box.scrollHeight : 0);
  });
}

async function refresh() {
  const mine = ++asked;
  clearTimeout(timer);
  try {
    const choices = { job: location.hash.slice(1), span: byId("span").value, search: byId("search").value };
    const parts = document.hidden ? {} : await ask("live", choices);
    if (mine !== asked) return;
    for (const [id, html] of Object.entries(parts)) {
      if (html !== shown[id] && !isPressed && !isBeingSelected(byId(id))) swap(byId(id), html);
    }
    if (isCutOff) say("");
    isCutOff = false;
  } catch (error) {
    isCutOff = true;
    say(error instanceof TypeError ? "The dashboard does not answer. Start it again: gpubus dashboard" : error.message);
  }
  if (mine === asked) timer = setTimeout(refresh, 1000);
}

async function act(event) {
  const { job, cancel, cancelSweep } = event.target.closest("button, [data-job]")?.dataset ?? {};
  if (job !== undefined && getSelection().isCollapsed) {
    say("");
    location.hash = job;
    scrollTo(0, 0);
  } else if ((cancel || cancelSweep) && confirm(cancel ? `Cancel job ${cancel}?` : `Cancel all of sweep ${cancelSweep}?`)) {
    await ask("cancel", cancel ? { job: cancel } : { sweep: cancelSweep }, "POST").catch((error) => say(error.message));
    refresh();
  }
}

function useTheme(theme) {
  document.documentElement.className = byId("theme").value = localStorage.theme = theme;
}

addEventListener("click", act);
addEventListener("keydown", (event) => event.key === "Enter" && event.target.matches("tr") && act(event));
addEventListener("pointerdown", (event) => { isPressed = event.button === 0 && !!event.target.closest("main"); });
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => { isPressed = false; });
addEventListener("hashchange", refresh);
byId("search").oninput = () => { clearTimeout(timer); timer = setTimeout(refresh, 200); };
byId("span").onchange = refresh;
byId("theme").onchange = (event) => useTheme(event.target.value);
useTheme(localStorage.theme ?? "auto");
refresh();
