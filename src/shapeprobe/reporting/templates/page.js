// Behaviour shared by all pages: table of contents, glossary tooltips, copy buttons and printing.

/** Callbacks that attach behaviour to a newly inserted DOM subtree, given its root. */
const initializers = [];
/** Promises that must settle before the page's load event. */
const pendingLoads = [];
const initializeSubtree = root => initializers.forEach(initializer => initializer(root));

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const formatCount = count => count.toLocaleString("en");

const unpacked = new WeakMap();
/** Decodes and caches the JSON that `pack_json` wrote into `script`. */
function unpackJson(script) {
  if (!unpacked.has(script)) {
    const text = atob(script.textContent), bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    unpacked.set(script, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return unpacked.get(script);
}

function buildTableOfContents() {
  const bar = document.querySelector("nav div"), headings = [...document.querySelectorAll("main h2")];
  const links = headings.map(heading => {
    heading.id ||= "part-" + heading.textContent.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
    return createElement("a", { href: `#${heading.id}`, textContent: heading.dataset.short ?? heading.textContent });
  });
  bar.append(createElement("a", { href: "#top", textContent: "Top" }), ...links);
  addEventListener("scroll", () => {
    const currentIndex = headings.findLastIndex(heading => heading.getBoundingClientRect().top < innerHeight / 3);
    links.forEach((link, i) => link.ariaCurrent = i === currentIndex ? "location" : null);
  }, { passive: true });
}

function enableTooltips() {
  const tip = document.getElementById("tip");
  let activeTerm = null;
  function showTooltip(term) {
    activeTerm?.removeAttribute("aria-describedby");
    activeTerm = term;
    tip.hidden = !term;
    if (!term) return;
    tip.textContent = term.dataset.tip;
    term.setAttribute("aria-describedby", "tip");
    const box = term.getBoundingClientRect(), fits = box.bottom + tip.offsetHeight + 12 < innerHeight;
    tip.style.left = `${Math.max(8, Math.min(box.left, document.documentElement.clientWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${fits ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
  }
  for (const event of ["pointerover", "focusin"]) addEventListener(event, ({ target }) => showTooltip(target.closest?.("[data-tip]")));
  addEventListener("focusout", () => showTooltip(null));
  addEventListener("scroll", () => activeTerm && showTooltip(activeTerm), { passive: true, capture: true });
  addEventListener("keydown", ({ key }) => key === "Escape" && showTooltip(null));
}

addEventListener("click", async ({ target }) => {
  const button = target.closest("button[data-copy]");
  if (!button) return;
  const source = button.dataset.copy, name = button.dataset.name ??= button.textContent;
  const text = source.startsWith("#") ? new URL(source, location).href : document.getElementById(source).textContent;
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => button.textContent = name, 1500);
  } catch {
    prompt("The browser does not allow copying. Copy it from here:", text);
  }
});

addEventListener("click", ({ target }) => {
  const heading = target.closest(".onward")?.closest("article").querySelector(".used h4");
  heading?.scrollIntoView();
  heading?.focus({ preventScroll: true });
});

addEventListener("beforeprint", () => {
  const closed = document.querySelectorAll("details:not([open], .screen)");
  closed.forEach(details => details.open = true);
  addEventListener("afterprint", () => closed.forEach(details => details.open = false), { once: true });
});

// Collapsed sections stay compressed until they are first opened.
initializers.push(root => root.querySelectorAll("details > [data-packed]").forEach(box => {
  box.parentElement.addEventListener("toggle", async () => {
    box.innerHTML = await unpackJson(box.firstElementChild);
    initializeSubtree(box);
  }, { once: true });
}));

function initializePage() {
  buildTableOfContents();
  enableTooltips();
  initializeSubtree(document);
  // An iframe with an open document delays the load event, which is when a headless browser prints.
  const frame = document.body.appendChild(createElement("iframe", { hidden: true }));
  frame.contentDocument?.open();
  Promise.all(pendingLoads).finally(() => {
    frame.contentDocument?.close();
    frame.remove();
  });
}
