// Keeps a page current. The server renders everything, and every page works without this script.

const POLL_MS = 3000;
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const sources = new WeakMap(); // what the server sent for each child of a live region
const byId = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function showTimes() {
  for (const time of document.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const seconds = (at - Date.now()) / 1000;
    const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
    let text = unit ? relative.format(Math.trunc(seconds / size), unit) : seconds > 5 ? "in under a minute" : "just now";
    if (time.dataset.style === "clock" && seconds > -86400) text = at.toLocaleTimeString([], { hour12: false });
    else if (time.dataset.style !== "ago") text = at.toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    if (time.textContent !== text) time.textContent = text;
    time.title = at.toLocaleString();
  }
}

// A host's CSRF token may differ at each rendering, which is no reason to replace a half-filled form.
const sourceOf = (element) => element.outerHTML.replaceAll(/data-proof="" value="[^"]*"/g, "");

function replace(old, fresh) {
  const [before, after] = [old, fresh].map((root) => [root, ...root.querySelectorAll("details, summary, a, button")]);
  const focused = before.indexOf(document.activeElement);
  before.forEach((element, at) => element.open && after[at]?.setAttribute("open", ""));
  old.replaceWith(fresh);
  // The focus must never land on a button that does something else.
  if (after[focused]?.matches("a, summary")) after[focused].focus({ preventScroll: true });
}

// Only the children that changed are touched, so that focus, selections and typed text stay.
function merge(region, update) {
  const wanted = [...update.children];
  const ids = new Set(wanted.map((child) => child.id));
  for (const child of [...region.children]) if (!ids.has(child.id)) child.remove();
  wanted.forEach((fresh, at) => {
    const old = [...region.children].find((child) => child.id === fresh.id);
    sources.set(fresh, sourceOf(fresh));
    const shown = old && sources.get(old) === sources.get(fresh) ? old : fresh;
    if (old && shown === fresh) replace(old, fresh);
    if (region.children[at] !== shown) region.insertBefore(shown, region.children[at] ?? null);
  });
}

function keepingTheEndInView(change) {
  const page = document.documentElement;
  const isAtEnd = page.scrollHeight - page.scrollTop - page.clientHeight < 80;
  guardingButtons(() => {
    change();
    if (isAtEnd && document.body.dataset.stream) page.scrollTop = page.scrollHeight;
  });
}

// Starts the style sheet's `arriving` again for each button that the change has moved.
function guardingButtons(change) {
  const buttons = [...document.querySelectorAll("[data-live] form button")];
  const before = buttons.map((button) => button.getBoundingClientRect());
  change();
  const moved = buttons.filter((button, at) => {
    const { x, y } = button.getBoundingClientRect();
    return Math.hypot(x - before[at].x, y - before[at].y) > 2;
  });
  for (const button of moved) button.style.animation = "none";
  document.body.getBoundingClientRect(); // makes the browser take that in
  for (const button of moved) button.style.animation = "";
}

// The server keeps these cards in the list once they are settled. The oldest go, as a header's size is limited.
function shownCards() {
  const keys = (selector) => [...document.querySelectorAll(selector)].map((card) => card.dataset.key);
  return [...keys(".question:not(.settled)"), ...keys(".settled").reverse()].join(" ").slice(0, 4000);
}

const parsed = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
const OFFLINE = "The server cannot be reached, so this page may be out of date.";
const toast = (text) => (byId("toast").textContent = text);

async function load() {
  const response = await fetch(location.href, { headers: { "Bonnie-Shown": shownCards() } });
  if ([401, 403, 404].includes(response.status)) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = await parsed(response);
  keepingTheEndInView(() => {
    for (const region of document.querySelectorAll("[data-live]")) merge(region, page.getElementById(region.id));
    showDraft();
    showTimes();
  });
  for (const proof of page.querySelector("form[method=post]")?.querySelectorAll("[data-proof]") ?? []) {
    for (const field of document.getElementsByName(proof.name)) field.value = proof.value;
  }
  if (byId("toast").textContent === OFFLINE) toast("");
}

let isLoading = false;
let isStale = false;

async function refresh() {
  isStale = true;
  if (isLoading) return;
  isLoading = true;
  while (isStale) {
    isStale = false;
    await load().catch(() => toast(OFFLINE));
    await pause(200);
  }
  isLoading = false;
}

// The reply that is being written. It belongs after the record `seq`, and goes when a later one shows.
let draft = { seq: 0, text: "", notice: "" };
const shownSeq = () => Number(byId("status")?.dataset.seq);

function showDraft() {
  if (byId("draft")) byId("draft").textContent = draft.seq >= shownSeq() ? draft.text || draft.notice : "";
}

function hear(news) {
  if (!("text" in news || "retry" in news)) return setTimeout(refresh, 50); // a step is told just before it is saved
  if (news.seq !== draft.seq || "retry" in news) draft = { seq: news.seq, text: "", notice: "" };
  if ("retry" in news) draft.notice = `Trying again: ${news.retry}`;
  else draft.text += news.text;
  keepingTheEndInView(showDraft);
}

let listening = null;

// A stream that is refused or cut is tried again at the next poll, which meanwhile does its work.
async function listen() {
  if (listening || !document.body.dataset.stream) return;
  listening = new AbortController();
  try {
    const response = await fetch(`${document.body.dataset.stream}?seq=${shownSeq()}`, { signal: listening.signal });
    if (!response.ok) return;
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    draft = { seq: 0, text: "", notice: "" }; // the server sends its start again
    for (let part, rest = ""; !(part = await reader.read()).done; ) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line) hear(JSON.parse(line));
    }
  } catch {
    // As above.
  } finally {
    listening = null;
  }
}

// A browser has only six connections to a server, so a hidden tab gives its own up.
function keepUp() {
  if (document.hidden) return listening?.abort();
  if ("polls" in document.body.dataset) refresh();
  listen();
  showTimes();
}

// Posted from here, a form that is refused keeps what was typed into it.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post" || "leaves" in form.dataset) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  toast("");
  let isSettled = false;
  try {
    const body = new URLSearchParams(new FormData(form, event.submitter));
    const response = await fetch(form.action, { method: "POST", body });
    if (!response.ok) {
      const problem = (await parsed(response)).getElementById("problem")?.textContent;
      return toast(problem ?? (response.status === 401 ? "You are signed out." : `The server answered ${response.status}.`));
    }
    if (new URL(response.url).pathname !== location.pathname) return location.assign(response.url);
    const box = form.elements.text;
    if (box?.value === body.get("text")) box.value = "";
    if (form.id === "composer") guardingButtons(() => scrollTo(0, document.documentElement.scrollHeight));
    isSettled = Boolean(form.closest(".question"));
    refresh();
  } catch {
    toast("The server did not answer, so this may or may not have been done.");
  } finally {
    if (!isSettled) form.ariaBusy = null;
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") toast("");
  const sends = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (sends && event.target.matches(".composer textarea") && !matchMedia("(pointer: coarse)").matches) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

for (const child of document.querySelectorAll("[data-live] > *")) sources.set(child, sourceOf(child));
showTimes();
if (document.body.dataset.stream) scrollTo(0, document.documentElement.scrollHeight);
if (document.referrer.endsWith("/chat")) byId("composer")?.elements.text.focus();
byId("toast").addEventListener("click", () => toast(""));
document.addEventListener("visibilitychange", keepUp);
setInterval(keepUp, POLL_MS);
listen();
