// Keys, verdicts and keeping up with the folder. The server renders every page.
"use strict";

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const POLL_MS = 1500;
const BARS_HEIGHT = 110;

// Actions run one after another, so that keys pressed quickly keep their order.
let queue = Promise.resolve();
let isLeaving = false;
// Counts saves, so that a page fetched before one never replaces what it changed.
let saves = 0;

function enqueue(action) {
  queue = queue.then(() => isLeaving || action()).catch((error) => toast(`Not saved: ${error.message}`, true));
}

function go(address, message) {
  if (!address) return;
  if (message) sessionStorage.toast = message;
  isLeaving = true;
  document.body.classList.add("busy");
  location.assign(address);
}

function toast(text, isError = false) {
  const box = one("#toast");
  box.textContent = text;
  box.className = isError ? "error" : "";
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (box.textContent = ""), isError ? 15000 : 4000);
}

// Selection

const selected = () => one(".selected");

function select(element, scroll = true) {
  selected()?.classList.remove("selected");
  if (!element) return;
  element.classList.add("selected");
  element.focus({ preventScroll: true });
  if (scroll) element.scrollIntoView({ block: element.matches("a") ? "nearest" : "start" });
}

function isOnScreen(element) {
  const box = element.getBoundingClientRect();
  return box.bottom > BARS_HEIGHT && box.top < innerHeight;
}

// After scrolling away from the selection, a step starts from what is on the screen.
function step(by) {
  const stops = all("[data-stop]");
  const at = stops.indexOf(selected());
  const ahead = () => stops.find((stop) => stop.getBoundingClientRect().bottom > BARS_HEIGHT) ?? stops.at(-1);
  const next = at >= 0 && isOnScreen(stops[at]) ? stops[at + by] : ahead();
  if (next) select(next);
  else if (one(by > 0 ? "[rel=next]" : "[rel=prev]")) go(one(by > 0 ? "[rel=next]" : "[rel=prev]").href);
  else if (by < 0) select(one("#trace"), false);
}

// Verdicts

const undoable = () => JSON.parse(sessionStorage.undo ?? "[]");
const nameOf = (subject) => (subject.node == null ? "the trace" : `reply ${subject.node}`);

async function post(subject, change) {
  saves++;
  const response = await fetch("/verdict", { method: "POST", body: JSON.stringify({ subject, ...change }) });
  if (!response.ok) throw new Error(await response.text());
  const { before, after } = await response.json();
  saves++;
  for (const judge of all(".judge").filter((each) => each.dataset.subject === JSON.stringify(subject))) {
    Object.assign(judge.dataset, { verdict: after.verdict ?? "", note: after.note ?? "" });
    one("q", judge).textContent = after.note ?? "";
    for (const button of all("[aria-pressed]", judge)) button.ariaPressed = String(button.value === after.verdict);
  }
  return before;
}

async function save(judge, change) {
  const subject = JSON.parse(judge.dataset.subject);
  const before = await post(subject, change);
  const [field] = Object.keys(change);
  const page = location.pathname + location.search;
  const entry = { subject, change: { [field]: before[field] }, page, id: judge.closest("[id]").id };
  sessionStorage.undo = JSON.stringify([...undoable().slice(-199), entry]);
  const done = field === "note" ? "Saved the note on" : change.verdict ? `Saved “${change.verdict}” for` : "Cleared";
  const message = `${done} ${nameOf(subject)}. Press u to undo.`;
  toast(message);
  return message;
}

async function judgeAndGoOn(element, verdict) {
  const judge = element && one(".judge", element);
  if (!judge) return;
  // A reply that has been scrolled away from is not what its reader is looking at.
  if (element.id !== "trace" && !isOnScreen(element)) {
    select(element);
    return toast("This is what is selected. Press the key again to judge it.");
  }
  const message = await save(judge, { verdict });
  if (!verdict) return;
  if (element.id === "trace") go(one("#next-trace").href, message);
  else step(1);
}

async function undo() {
  const entries = undoable();
  const last = entries.pop();
  if (!last) return toast("There is nothing to undo.");
  await post(last.subject, last.change);
  sessionStorage.undo = JSON.stringify(entries);
  const message = `Took back the last change to ${nameOf(last.subject)}.`;
  if (last.page !== location.pathname + location.search) return go(`${last.page}#${last.id}`, message);
  select(document.getElementById(last.id), last.id !== "trace");
  toast(message);
}

function writeNote(judge) {
  if (!judge) return;
  const [dialog, input] = [one("#note"), one("#note-text")];
  one("label", dialog).textContent = `A note on ${nameOf(JSON.parse(judge.dataset.subject))}`;
  input.value = judge.dataset.note;
  one("form", dialog).onsubmit = () => {
    const note = input.value;
    enqueue(() => save(judge, { note }));
  };
  dialog.showModal();
}

// Opens a turn's folds, and fetches those that were too long to come with the page.
async function unfold(turn) {
  const omitted = one("a.omitted", turn);
  if (omitted) {
    const page = await load(omitted.href);
    one(".said", turn).replaceWith(one(".said", page.getElementById(turn.id) ?? one("article", page)));
    turn.dataset.whole = "";
  }
  for (const fold of all("details", turn)) fold.open = true;
}

// Keys and clicks

const KEYS = {
  j: () => step(1),
  k: () => step(-1),
  "]": () => go(one("#next-trace")?.href),
  "[": () => go(one("#previous-trace")?.href),
  g: () => judgeAndGoOn(selected(), "good"),
  b: () => judgeAndGoOn(selected(), "bad"),
  G: () => judgeAndGoOn(one("#trace"), "good"),
  B: () => judgeAndGoOn(one("#trace"), "bad"),
  x: () => judgeAndGoOn(selected(), null),
  n: () => writeNote(selected() && one(".judge", selected())),
  u: undo,
  e: () => {
    const folds = all("main details");
    const isOpen = folds.every((fold) => fold.open);
    for (const fold of folds) fold.open = !isOpen;
  },
  l: () => go(one("#to-list")?.href),
  "/": () => (one("[name=search]") ? one("[name=search]").select() : go("/traces#search")),
  "?": () => one("#keys").showModal(),
  Escape: () => select(one("#trace"), false),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || one("dialog[open]")) return;
  if (event.target.matches("input, select")) return void (event.key === "Escape" && event.target.blur());
  // A key that is held down must not judge one trace after another.
  if (!Object.hasOwn(KEYS, event.key) || (event.repeat && !"jk".includes(event.key))) return;
  event.preventDefault();
  enqueue(KEYS[event.key]);
});

addEventListener("click", (event) => {
  const [button, omitted] = [event.target.closest("button"), event.target.closest("a.omitted")];
  const [judge, stop] = [button?.closest(".judge"), event.target.closest("[data-stop]:not(a), #trace")];
  if (stop && stop !== selected()) select(stop, false);
  if (judge && button.value === "note") writeNote(judge);
  else if (judge) enqueue(() => save(judge, { verdict: judge.dataset.verdict === button.value ? null : button.value }));
  else if (button?.dataset.key) enqueue(KEYS[button.dataset.key]);
  else if (button?.id === "copy") navigator.clipboard.writeText(one("#command").textContent).then(() => toast("Copied."));
  else if (omitted && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    unfold(omitted.closest("article"));
  }
});

// Empty fields stay out of the address, and so do the filters of a view that is no longer the one listed.
addEventListener("formdata", ({ formData }) => {
  const before = new URLSearchParams(location.search);
  const hasMoved = ["view", "left_out"].some((name) => (formData.get(name) ?? "") !== (before.get(name) ?? ""));
  for (const [name, value] of [...formData]) {
    if (!value || (hasMoved && ["reason", "lost", "split"].includes(name))) formData.delete(name);
  }
}, true);
addEventListener("submit", (event) => event.target.closest("dialog") || document.body.classList.add("busy"));
addEventListener("change", (event) => event.target.matches("select, [type=checkbox]") && event.target.form.requestSubmit());

// Keeping up

async function load(address) {
  const response = await fetch(address, { headers: { "X-Wait": one(".pending.first") ? "folder" : "folder runs" } });
  if (response.status >= 500) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Tells a fold by its place, which outlasts a change of the page.
function foldsByPlace() {
  const counts = {};
  return all("main details").map((fold) => {
    const owner = fold.closest("[id]")?.id;
    counts[owner] = (counts[owner] ?? 0) + 1;
    return [`${owner} ${counts[owner]}`, fold];
  });
}

function isInUse() {
  const isTyping = all("main input").some((input) => input.value !== input.defaultValue);
  return isLeaving || isTyping || one("dialog[open]") || !getSelection().isCollapsed;
}

async function refresh() {
  const savesBefore = saves;
  const fresh = one("main", await load(location.href));
  await queue;
  if (!fresh || saves !== savesBefore || isInUse()) return;
  const main = one("main");
  if (fresh.dataset.stamp.split(" ")[0] === main.dataset.stamp.split(" ")[0] && one(".judge")) {
    // Only verdicts have changed.
    const judges = new Map(all(".judge", fresh).map((judge) => [judge.dataset.subject, judge]));
    for (const judge of all(".judge")) {
      const now = judges.get(judge.dataset.subject) ?? judge;
      if (now.dataset.verdict !== judge.dataset.verdict || now.dataset.note !== judge.dataset.note) judge.replaceWith(now);
    }
    main.dataset.stamp = fresh.dataset.stamp;
    return;
  }
  const open = new Map(foldsByPlace().map(([place, fold]) => [place, fold.open]));
  const [was, wholes, field] = [selected(), all("[data-whole]"), document.activeElement.name];
  const top = all("main [id]").find((each) => each.id !== "trace" && each.getBoundingClientRect().top >= 0);
  const offset = top?.getBoundingClientRect().top;
  const isFirstDrawing = one(".pending");
  main.replaceWith(fresh);
  for (const turn of wholes) {
    const now = document.getElementById(turn.id);
    if (now && isSameReply(turn, now)) {
      one(".said", now).replaceWith(one(".said", turn));
      now.dataset.whole = "";
    }
  }
  for (const [place, fold] of foldsByPlace()) fold.open = open.get(place) ?? fold.open;
  if (was) {
    const now = was.id ? document.getElementById(was.id) : one("[data-stop]", document.getElementById(was.closest("[id]")?.id) ?? fresh);
    select(now && (now.id === "trace" || isSameReply(was, now)) ? now : null, false);
  }
  if (field) one(`main [name=${field}]`)?.focus();
  const nowTop = top && document.getElementById(top.id);
  if (nowTop && scrollY) scrollBy(0, nowTop.getBoundingClientRect().top - offset);
  if (isFirstDrawing && location.hash) one(":target")?.scrollIntoView();
}

// A rebuild can give a number to another reply, and the selection must not pass to that.
function isSameReply(old, now) {
  const [a, b] = [old, now].map((each) => JSON.parse(one(".judge", each)?.dataset.subject ?? "{}").anchor);
  return a === b;
}

async function keepUp() {
  for (;;) {
    try {
      if (!document.hidden) {
        const response = await fetch("/stamp");
        one("#offline").hidden = response.ok;
        const stamp = await response.text();
        if (response.ok && !isInUse() && (stamp !== one("main").dataset.stamp || one(".pending"))) await refresh();
      }
    } catch {
      one("#offline").hidden = isLeaving;
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function arrive() {
  isLeaving = false;
  document.body.classList.remove("busy");
  const node = new URLSearchParams(location.search).get("node");
  const target = document.getElementById(location.hash ? decodeURIComponent(location.hash.slice(1)) : `n${node}`);
  const stop = target && (target.matches("[data-stop]") ? target : one("[data-stop]", target.matches("tr") ? target : document.head));
  // A match of a search is shown, while the trace stays what a key judges.
  const isMatch = new URLSearchParams(location.search).has("search") && one("#trace");
  select((!isMatch && stop) || one("#trace"), false);
  if (target?.matches("article")) {
    target.scrollIntoView();
    if (isMatch) unfold(target);
  }
  if (location.hash === "#search") one("[name=search]")?.focus();
  if (sessionStorage.toast) toast(sessionStorage.toast);
  delete sessionStorage.toast;
}

addEventListener("pageshow", (event) => event.persisted && arrive());
addEventListener("hashchange", arrive);
arrive();
keepUp();
