// Keeps the key with which this browser reads. A cookie would also be sent to every other port of the host.

const STORAGE_NAME = `observer-key ${document.documentElement.dataset.root}`;
const LINK_PREFIX = "#key=";
const form = document.getElementById("sign-in");
const formError = form.querySelector("[role=alert]");

let key = "";
let pendingSignIn = null;

try {
  key = localStorage.getItem(STORAGE_NAME) ?? "";
} catch {
  // Where storage is blocked, the key lasts as long as the page.
}

// Not `Authorization`, which a proxy in front of the service may need for itself.
const createHeaders = (credential) => ({ "Observer-Key": credential });

/** Exchanges a token or a link's key for the key to keep. Returns the HTTP status, or 0 if there is no response. */
async function exchangeCredential(credential) {
  if (!/^[!-~]+$/.test(credential)) return 401;
  const url = `${document.documentElement.dataset.root}/sign-in`;
  const response = await fetch(url, { headers: createHeaders(credential) }).catch(() => null);
  if (response?.ok) {
    ({ key } = await response.json());
    try {
      localStorage.setItem(STORAGE_NAME, key);
    } catch {
      // As above.
    }
  }
  return response?.status ?? 0;
}

/** A link carries its key in the fragment, which reaches neither the service's log nor a proxy's. */
async function consumeLink() {
  if (!location.hash.startsWith(LINK_PREFIX)) return;
  const credential = location.hash.slice(LINK_PREFIX.length);
  history.replaceState(null, "", location.pathname + location.search);
  if ((await exchangeCredential(credential)) === 401) formError.textContent = "That link is no longer valid.";
}

async function showForm() {
  const { promise, resolve } = Promise.withResolvers();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const status = await exchangeCredential(form.elements.token.value.trim());
    const errors = { 200: "", 401: "That token is wrong.", 403: "That token may only write." };
    formError.textContent = errors[status] ?? "The service does not answer.";
    if (status === 200) resolve();
  };
  form.hidden = false;
  form.elements.token.focus();
  await promise;
  form.reset();
  form.hidden = true;
}

const linkConsumed = consumeLink();
// Pasting a link into a tab that shows its address changes only the fragment.
addEventListener("hashchange", () => location.hash.startsWith(LINK_PREFIX) && location.reload());

/** Fetches with the key. If the service rejects it, waits until the user has signed in and fetches again. */
export async function fetchSignedIn(url, timeoutMs) {
  await linkConsumed;
  for (;;) {
    const sentKey = key;
    const response = await fetch(url, { headers: createHeaders(sentKey), signal: AbortSignal.timeout(timeoutMs) });
    if (response.status !== 401) return response;
    if (key === sentKey) await (pendingSignIn ??= showForm().finally(() => (pendingSignIn = null)));
  }
}
