"use strict";
// Text from a recording enters the page only as text nodes.

const runs = JSON.parse(document.getElementById("data").textContent);
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const HEALTHS = { nan: "NaN", inf: "Inf", unmeasured: "?", finite: "ok" };

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const counted = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
const runOf = (element) => runs[element.closest("[data-run]").dataset.run];

// Outermost call first, as in a traceback. The framework's own frames are hidden, unless there are no others.
function drawStack(run, number) {
  const calls = run.stacks[number].map((call) => {
    const [file, line, name, owner, text] = run.calls[call];
    const where = make("span", "", line ? `${run.files[file]}:${line} in ${name}` : name);
    return make("p", owner === "user" ? "call own" : owner === "library" ? "call" : "call inner", where, make("code", "", text));
  });
  const stack = make("div", "stack", ...(calls.length ? calls : ["No stack was recorded."]));
  const inner = all(".inner", stack);
  if (inner.length && inner.length < calls.length) {
    const button = stack.appendChild(make("button", ""));
    const toggle = () => {
      for (const call of inner) call.hidden = !call.hidden;
      button.textContent = `${inner[0].hidden ? "Show" : "Hide"} ${counted(inner.length, "framework frame")}`;
    };
    button.addEventListener("click", toggle);
    toggle();
  }
  return stack;
}

function drawOp(run, [name, phase, dtype, health, times, badTimes, range, stack]) {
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
  op.addEventListener("toggle", () => op.append(drawStack(run, stack)), { once: true });
  return op;
}

function setLine(line, isOpen) {
  if (isOpen === (line.getAttribute("aria-expanded") === "true")) return;
  line.setAttribute("aria-expanded", isOpen);
  if (!isOpen) return line.nextElementSibling.remove();
  const run = runOf(line);
  const ops = make("div", "ops", ...line.dataset.ops.split(" ").map((op) => drawOp(run, run.ops[op])));
  if (Number(line.dataset.more)) {
    ops.append(make("p", "muted", `Left out: ${counted(Number(line.dataset.more), "more op")}. opscope ps lists them.`));
  }
  line.after(ops);
}

function chooseStop(node) {
  for (const other of all(".node")) {
    other.setAttribute("aria-pressed", other === node);
    document.getElementById(other.getAttribute("aria-controls")).hidden = other !== node;
  }
  const stop = document.getElementById(node.getAttribute("aria-controls"));
  if (stop.dataset.stack && !stop.querySelector(".stack")) stop.append(drawStack(runOf(stop), stop.dataset.stack));
}

// A graph or a listing is one stop for Tab, and the arrow keys move within it.
function addKeys(group) {
  const buttons = all(":is(.node, button.line)", group);
  const settle = (chosen) => buttons.forEach((button) => (button.tabIndex = button === chosen ? 0 : -1));
  settle(buttons.find((button) => button.matches(".origin")) ?? buttons[0]);
  group.addEventListener("focusin", ({ target }) => buttons.includes(target) && settle(target));
  group.addEventListener("keydown", (event) => {
    const line = event.target.closest(".ops")?.previousElementSibling ?? event.target;
    if (event.key === "Escape" && line.matches("button.line")) {
      setLine(line, false);
      return line.focus();
    }
    const at = buttons.indexOf(event.target);
    const moves = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1 };
    const next = buttons[{ ...moves, Home: 0, End: buttons.length - 1 }[event.key]];
    if (at < 0 || !next || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    next.focus();
    if (next.matches(".node")) chooseStop(next);
  });
}

// In a notebook's frame a fragment would lead to the notebook's own address, so links scroll by themselves.
function linkTo(target, text, reveal) {
  const link = make("a", "", text);
  link.href = `#${target.closest("section").id}`;
  link.addEventListener("click", (event) => {
    event.preventDefault();
    reveal?.();
    target.scrollIntoView({ block: reveal ? "center" : "start" });
    target.focus({ preventScroll: true });
  });
  return link;
}

function linkPlace(place) {
  const { file, line, of } = place.dataset;
  const listing = all(".file").find(({ dataset }) => dataset.path === file && dataset.run === of);
  const target = listing && all("button.line", listing).find(({ dataset }) => dataset.n === line);
  if (!target) return;
  const reveal = () => {
    listing.open = true;
    setLine(target, true);
  };
  place.replaceChildren(linkTo(target, place.textContent, reveal));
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

for (const node of all(".node")) node.addEventListener("click", () => chooseStop(node));
for (const line of all("button.line")) {
  line.addEventListener("click", () => {
    const isSelecting = line.contains(getSelection().anchorNode) && !getSelection().isCollapsed;
    if (!isSelecting) setLine(line, line.getAttribute("aria-expanded") !== "true");
  });
}
for (const section of all("section")) {
  section.tabIndex = -1;
  document.querySelector("nav")?.append(linkTo(section, section.dataset.title));
}
for (const row of all(".tall tr.origin")) row.closest(".tall").scrollTop = row.offsetTop - 3 * row.offsetHeight;
all("[data-keys]").forEach(addKeys);
all("[data-file]").forEach(linkPlace);
all(".hop .node").slice(0, 1).forEach(chooseStop);
document.getElementById("theme")?.addEventListener("click", () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
});
if (window.frameElement) fitNotebook(window.frameElement);
