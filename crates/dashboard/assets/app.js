// Keeps the open page up to date, and sends the forms. The server makes all HTML, and escapes all text in it.

const FOCUSABLE = "a[href], button";
const TIME_LIMIT_MS = 10_000;

/** The ETag of what is shown. */
let shown = "";
/** Counts requests, so that a late answer does not replace a newer one. */
let asked = 0;

/** @param {string} text */
function parse(text) {
  return new DOMParser().parseFromString(text, "text/html");
}

/**
 * @param {string} id
 * @param {string} text An empty one removes the notice.
 * @param {string} tone
 */
function notify(id, text, tone = "bad") {
  const place = document.getElementById(id);
  if (place && place.textContent !== text) {
    const notice = Object.assign(document.createElement("p"), { className: `notice ${tone}`, textContent: text });
    place.replaceChildren(...(text ? [notice] : []));
  }
}

/**
 * Changes only what differs, so that a selection and a link under the pointer outlast an update.
 * @param {Node} old
 * @param {Node} fresh
 */
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.childNodes.length === fresh.childNodes.length && old.cloneNode().isEqualNode(fresh.cloneNode())) {
    const children = [...fresh.childNodes];
    for (const [index, child] of [...old.childNodes].entries()) patch(child, children[index]);
  } else {
    old.parentNode?.replaceChild(fresh, old);
  }
}

/** @param {Document} page */
function show(page) {
  // Forms are not updated, so a page that gains or loses its own is loaded anew.
  if (!page.getElementById("controls") !== !document.getElementById("controls")) return location.reload();
  const focused = document.activeElement;
  document.title = page.title;
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) patch(part, fresh);
  }
  if (focused && !focused.isConnected) {
    const name = (/** @type {Element} */ element) => element.id || element.getAttribute("href");
    const same = [...document.querySelectorAll(FOCUSABLE)].find((element) => name(element) === name(focused));
    if (same instanceof HTMLElement) same.focus({ preventScroll: true });
  }
}

async function update() {
  const own = ++asked;
  try {
    const headers = { "If-None-Match": shown };
    const response = await fetch(location.href, { headers, signal: AbortSignal.timeout(TIME_LIMIT_MS) });
    const text = await response.text();
    if (own !== asked) return;
    if (response.status === 401) {
      return notify("connection", "The dashboard was started again. Open the new URL that it printed.");
    }
    if (response.status >= 500) throw new Error(response.statusText);
    notify("connection", "");
    if (response.status !== 304) {
      shown = response.headers.get("ETag") ?? "";
      show(parse(text));
    }
  } catch {
    notify("connection", "The connection is lost, so this page is out of date. Is hostel dashboard still running?");
  }
}

async function follow() {
  if (!document.hidden) await update();
  setTimeout(follow, Number(document.body.dataset.interval));
}

/** @param {HTMLFormElement} form */
function filterBy(form) {
  const apply = (/** @type {Event} */ event) => {
    event.preventDefault();
    const fields = new FormData(form, event instanceof SubmitEvent ? event.submitter : null);
    const filled = [...fields].filter(([, value]) => value).map(([name, value]) => [name, String(value)]);
    history.replaceState(null, "", `?${new URLSearchParams(filled)}`);
    update();
  };
  form.addEventListener("input", apply);
  form.addEventListener("submit", apply);
}

/**
 * Unlike `File.text`, it honours a byte order mark.
 * @param {File} file
 * @returns {Promise<string>}
 */
function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsText(file);
  });
}

/** @param {HTMLFormElement} form */
function planBy(form) {
  const manifests = form.querySelector("textarea");
  if (!manifests) return;
  const take = async (/** @type {FileList | null | undefined} */ files) => {
    if (!files?.length) return;
    try {
      manifests.value = (await Promise.all([...files].map(read))).join("\n---\n");
      form.requestSubmit();
    } catch {
      notify("result", "That cannot be read. Drop files, not a folder.");
    }
  };
  form.addEventListener("change", ({ target }) => target instanceof HTMLInputElement && take(target.files));
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (event.dataTransfer?.files.length) event.preventDefault();
    take(event.dataTransfer?.files);
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    notify("result", "Planning…", "busy");
    const url = new URL(location.href);
    url.searchParams.set("namespace", String(new FormData(form).get("namespace")));
    try {
      const response = await fetch(url, { method: "POST", body: manifests.value });
      const text = await response.text();
      if (!response.ok) return notify("result", response.status === 413 ? "That is over 32 MiB. Plan it in parts." : text);
      document.getElementById("result")?.replaceChildren(...parse(text).body.childNodes);
    } catch {
      notify("result", "The connection is lost. Is hostel dashboard still running?");
    }
  });
}

const filter = document.getElementById("filter");
const plan = document.getElementById("plan");
if (filter instanceof HTMLFormElement) filterBy(filter);
if (plan instanceof HTMLFormElement) planBy(plan);
follow();
