"use strict";
// Text from a recording enters the page only as text nodes.

const runs = JSON.parse(document.getElementById("data").textContent);
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const HEALTHS = { nan: "NaN", inf: "Inf", unmeasured: "?", finite: "ok" };
const LIBRARY_FRAMES = 3;
const narrow = matchMedia("screen and (max-width: 760px)"); // as in page.css

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const counted = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
const runOf = (element) => runs[element.closest("[data-run]").dataset.run];

// Outermost call first, as in a traceback. At first it has the user's frames, and the last few that those led to.
function drawStack(run, number) {
  const frames = run.stacks[number].map((call) => run.calls[call]);
  const calls = frames.map(([file, line, name, owner, text]) => {
    const parts = (line ? `${run.files[file]}:${line} in ${name}` : name).split(/(?<=\/)/);
    const where = make("span", "", ...parts.flatMap((part) => [part, make("wbr")]));
    return make("p", owner === "user" ? "call own" : "call", where, make("code", "", text));
  });
  const ownedBy = (owner) => calls.filter((_, at) => frames[at][3] === owner);
  const lastOwn = frames.findLastIndex((frame) => frame[3] === "user");
  const inside = ownedBy("library").filter((call) => calls.indexOf(call) > lastOwn);
  const shown = new Set([...ownedBy("user"), ...inside.slice(-LIBRARY_FRAMES)]);
  const folded = calls.filter((call) => !shown.has(call));
  const stack = make("div", "stack", ...(calls.length ? calls : ["No stack was recorded."]));
  if (folded.length && shown.size) {
    const button = stack.appendChild(make("button", ""));
    const whose = ownedBy("library").some((call) => !shown.has(call)) ? "libraries and the framework" : "the framework";
    const toggle = () => {
      for (const call of folded) call.hidden = !call.hidden;
      button.textContent = `${folded[0].hidden ? "Show" : "Hide"} ${counted(folded.length, "frame")} of ${whose}`;
    };
    button.addEventListener("click", toggle);
    toggle();
  }
  return stack;
}

function drawOp(run, number, key) {
  const [name, phase, dtype, health, times, badTimes, range] = run.ops[number];
  const row = make(
    "summary",
    "",
    make("span", health ? `health ${health}` : "", HEALTHS[health] ?? ""),
    make("code", "", name),
    make("span", "muted", [phase, dtype].filter(Boolean).join(" · ")),
    make("span", "range", range),
    make("span", "muted", (badTimes ? `not finite in ${badTimes.toLocaleString("en")} of ` : "") + counted(times, "run")),
  );
  const op = make("details", "op", row);
  Object.assign(op.dataset, { key, number });
  row.addEventListener("click", (event) => {
    event.preventDefault();
    go(toggled("stack", key, !op.open));
  });
  return op;
}

function setOp(op, opens) {
  const run = runOf(op);
  if (opens && !op.querySelector(".stack")) op.append(drawStack(run, run.ops[op.dataset.number].at(-1)));
  op.open = opens;
}

const isOpen = (line) => line.getAttribute("aria-expanded") === "true";

function setLine(line, opens) {
  if (opens === isOpen(line)) return;
  line.setAttribute("aria-expanded", opens);
  if (!opens) return line.nextElementSibling.remove();
  line.closest(".file").open = true;
  const run = runOf(line);
  const ops = make("div", "ops", ...line.dataset.ops.split(" ").map((op) => drawOp(run, op, `${keyOf(line)}:${op}`)));
  if (Number(line.dataset.more)) {
    ops.append(make("p", "muted", `Left out: ${counted(Number(line.dataset.more), "more op")}. opscope ps lists them.`));
  }
  line.after(ops);
}

const stopOf = (node) => document.getElementById(node.getAttribute("aria-controls"));

// On a narrow screen the end of the path is far away, so an op opens in its place.
function chooseStop(node) {
  for (const other of nodes) {
    other.setAttribute("aria-pressed", other === node);
    other.tabIndex = other === node ? 0 : -1;
    stopOf(other).hidden = other !== node;
  }
  const stop = stopOf(node);
  if (stop.dataset.stack && !stop.querySelector(".stack")) stop.append(drawStack(runOf(stop), stop.dataset.stack));
  const before = node.closest(narrow.matches ? ".hop, .inputs" : ".graph");
  if (before.nextElementSibling !== stop) before.after(stop);
}

// The address holds all that the reader has chosen, such as #op=3&line=train.py:12&at=line, and the page follows it.
// `at` is where it takes someone who opens it: a section, or the last line. A frame in a notebook has no address.
const hasAddress = window.top === window;
let choice = new URLSearchParams(hasAddress ? location.hash.slice(1) : "");

const addressOf = (params) => `#${params.toString().replaceAll("%3A", ":").replaceAll("%2F", "/")}`;

const lineKey = (run, path, number) => `${run === "0" ? "" : "B:"}${path}:${number}`;

function keyOf(line) {
  const { run, path } = line.closest(".file").dataset;
  return lineKey(run, path, line.dataset.n);
}

function changed(changes, from = choice) {
  const params = new URLSearchParams(from);
  for (const [name, value] of Object.entries(changes)) params.set(name, value);
  return params;
}

// What is closed takes along what was open within it.
function toggled(name, key, opens, from = choice) {
  const stays = ([own, value]) => !(own === name && value === key) && (opens || !value.startsWith(`${key}:`));
  const params = new URLSearchParams([...from].filter(stays));
  if (opens) params.append(name, key);
  return changed({ at: params.has("line") ? "line" : "source" }, params);
}

// An entry of the history also has the height, within a section, since what is open above that may change.
function remember(how = "replaceState") {
  const section = all("section").findLast((own) => own.offsetTop <= scrollY) ?? document.querySelector("section");
  const place = { section: section.id, depth: scrollY - section.offsetTop };
  try {
    if (hasAddress) history[how](place, "", how === "pushState" || choice.size ? addressOf(choice) : undefined);
  } catch {
    // A sandbox, or a limit on how often it may change, costs only the address.
  }
}

function go(params, how = "pushState") {
  const isNew = params.toString() !== choice.toString();
  remember();
  choice = params;
  show();
  if (isNew) remember(how);
}

function show() {
  const node = nodes.find(({ dataset }) => dataset.stop === choice.get("op")) ?? document.querySelector(".hop .node");
  if (node) chooseStop(node);
  const [open, stacks] = ["line", "stack"].map((name) => new Set(choice.getAll(name)));
  for (const [key, line] of lines) setLine(line, open.has(key));
  for (const op of all(".op")) setOp(op, stacks.has(op.dataset.key));
}

function scrollToChoice() {
  const at = choice.get("at") ?? (choice.has("line") ? "line" : choice.has("op") ? "op" : null);
  const chosen = { line: lines.get(choice.getAll("line").at(-1)), op: document.querySelector(".node[aria-pressed=true]") };
  const target = Object.hasOwn(chosen, at) ? chosen[at] : all("section").find(({ id }) => id === at);
  target?.closest(".file")?.setAttribute("open", "");
  target?.scrollIntoView({ block: target.matches("section") ? "start" : "center" });
  target?.focus({ preventScroll: true });
  remember();
}

function followAddress() {
  choice = new URLSearchParams(location.hash.slice(1));
  show();
  const section = document.getElementById(history.state?.section);
  if (section) scrollTo(0, section.offsetTop + history.state.depth);
  else scrollToChoice();
}

function chooseByHand(node, how) {
  const { top } = node.getBoundingClientRect();
  go(changed({ op: node.dataset.stop, at: "op" }), how);
  scrollBy(0, node.getBoundingClientRect().top - top); // an op above it may have closed
}

// A graph or a listing is one stop for Tab, and the arrow keys move within it.
function addKeys(group) {
  const buttons = all(":is(.node, button.line)", group);
  if (!group.matches(".graph")) {
    const settle = (chosen) => buttons.forEach((button) => (button.tabIndex = button === chosen ? 0 : -1));
    settle(buttons.find((button) => button.matches(".origin")) ?? buttons[0]);
    group.addEventListener("focusin", ({ target }) => buttons.includes(target) && settle(target));
  }
  let hasMoved = false; // a walk with the arrow keys is one entry of the history
  group.addEventListener("focusout", ({ relatedTarget }) => (hasMoved &&= group.contains(relatedTarget)));
  group.addEventListener("click", () => (hasMoved = false));
  addEventListener("popstate", () => (hasMoved = false));
  group.addEventListener("keydown", (event) => {
    const line = event.target.closest(".ops")?.previousElementSibling ?? event.target;
    if (event.key === "Escape" && line.matches("button.line") && isOpen(line)) {
      go(toggled("line", keyOf(line), false));
      return line.focus();
    }
    const at = buttons.indexOf(event.target);
    const moves = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1 };
    const next = buttons[{ ...moves, Home: 0, End: buttons.length - 1 }[event.key]];
    if (at < 0 || !next || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    if (next.matches(".node")) chooseByHand(next, hasMoved ? "replaceState" : "pushState");
    hasMoved = true;
    next.focus();
  });
}

// In a notebook's frame a fragment would lead to the notebook's own address, so links scroll by themselves.
function linkTo(text, change) {
  const link = make("a", "", text);
  link.href = addressOf(change(new URLSearchParams()));
  link.addEventListener("click", (event) => {
    if (hasAddress && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
    event.preventDefault();
    go(change(choice));
    scrollToChoice();
  });
  return link;
}

function linkPlace(place) {
  const { file, line, of } = place.dataset;
  const key = lineKey(of, file, line);
  if (lines.has(key)) place.replaceChildren(linkTo(place.textContent, (from) => toggled("line", key, true, from)));
}

// The frame grows with the page, and takes the notebook's theme where the notebook tells it.
function fitNotebook(frame) {
  const fit = () => (frame.style.height = `${Math.ceil(document.body.getBoundingClientRect().height)}px`);
  new ResizeObserver(fit).observe(document.body);
  const notebook = frame.ownerDocument.body;
  const follow = () => {
    const { jpThemeLight, vscodeThemeKind } = notebook.dataset;
    if (jpThemeLight) root.dataset.theme = jpThemeLight === "true" ? "light" : "dark";
    if (vscodeThemeKind) root.dataset.theme = vscodeThemeKind.endsWith("light") ? "light" : "dark";
  };
  new MutationObserver(follow).observe(notebook, { attributes: true });
  follow();
}

const nodes = all(".node");
const lines = new Map(all("button.line").map((line) => [keyOf(line), line]));
for (const node of nodes) node.addEventListener("click", () => chooseByHand(node));
for (const [key, line] of lines) {
  line.addEventListener("click", () => {
    const isSelecting = line.contains(getSelection().anchorNode) && !getSelection().isCollapsed;
    if (!isSelecting) go(toggled("line", key, !isOpen(line)));
  });
}
for (const section of all("section")) {
  section.tabIndex = -1;
  document.querySelector("nav")?.append(linkTo(section.dataset.title, (from) => changed({ at: section.id }, from)));
}
for (const row of all(".tall tr.origin")) row.closest(".tall").scrollTop = row.offsetTop - 3 * row.offsetHeight;
all("[data-keys]").forEach(addKeys);
all("[data-file]").forEach(linkPlace);
narrow.addEventListener("change", show);
if (hasAddress) {
  history.scrollRestoration = "manual"; // Firefox would restore it before the page has its old length
  let settling;
  addEventListener("scroll", () => {
    clearTimeout(settling);
    settling = setTimeout(() => remember(), 150);
  });
  addEventListener("popstate", followAddress);
  followAddress();
} else show();
document.getElementById("theme")?.addEventListener("click", () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
});
if (window.frameElement) fitNotebook(window.frameElement);
