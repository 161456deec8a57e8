// Keeps a page up to date by fetching it again and changing only what differs. Pages work without this.

const POLL_INTERVAL_MS = 1500;
const RESUBMIT_DELAY_MS = 5000;
const content = document.getElementById("content");

const hasUserInput = (node) => [...(node.querySelectorAll?.("textarea") ?? [])].some((field) => field.value);
const isSameKind = (current, updated) => current.nodeName === updated.nodeName && current.id === updated.id;

function updateNode(current, updated) {
  if (current.nodeName === "TEXTAREA" || current.isEqualNode(updated)) return;
  if (current.nodeType !== Node.ELEMENT_NODE) {
    current.nodeValue = updated.nodeValue;
    return;
  }
  for (const name of new Set([...current.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    // The user controls whether a <details> element is open.
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  updateChildren(current, [...updated.childNodes]);
}

// A node that stays is never moved, since moving it would take its focus.
function updateChildren(parent, updatedChildren) {
  const byId = new Map([...parent.children].filter((child) => child.id).map((child) => [child.id, child]));
  let next = parent.firstChild;
  const removeUntil = (stop) => {
    while (next && next !== stop) {
      const removed = next;
      next = next.nextSibling;
      byId.delete(removed.id);
      if (hasUserInput(removed)) removed.classList.add("stale");
      else removed.remove();
    }
  };
  for (const updated of updatedChildren) {
    if (byId.has(updated.id)) removeUntil(byId.get(updated.id));
    if (next && isSameKind(next, updated)) {
      updateNode(next, updated);
      next = next.nextSibling;
    } else {
      parent.insertBefore(updated, next);
    }
  }
  removeUntil(null);
}

async function fetchContent() {
  const response = await fetch(content.dataset.live, { signal: AbortSignal.timeout(30_000) });
  if (!response.ok) return null;
  return new DOMParser().parseFromString(await response.text(), "text/html").getElementById("content");
}

async function pollForUpdates() {
  let elapsedMs = 0;
  while (content.dataset.live) {
    // A page that is slow to render is polled less often.
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS + Math.min(3 * elapsedMs, 30_000)));
    if (document.hidden) continue;
    const startMs = performance.now();
    const updated = await fetchContent().catch(() => null);
    elapsedMs = performance.now() - startMs;
    document.getElementById("offline").hidden = Boolean(updated);
    if (updated) updateNode(content, updated);
  }
}

pollForUpdates();

// A second submission would cancel the first one's response, and show an error for an action that succeeded.
let lastSubmitMs = -Infinity;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.timeStamp - lastSubmitMs < RESUBMIT_DELAY_MS) event.preventDefault();
  else lastSubmitMs = event.timeStamp;
});

// A page from the back/forward cache would show completed tasks, or data from before a logout.
window.addEventListener("pageshow", (event) => {
  if (event.persisted) location.replace(location.href.split("#")[0]);
});
