// Prompts for the service's token, and stores it for this tab.

const STORAGE_KEY = "hitmill-token";
const PRINTABLE_ASCII = /^[ -~]+$/;
const dialog = document.getElementById("token");
const banner = document.getElementById("token-banner");
let pendingPrompt = null;

export function getAuthHeaders() {
  const token = sessionStorage.getItem(STORAGE_KEY);
  return token ? { Authorization: `Bearer ${token}` } : {};
}

/** Resolves once a token has been entered since the request with `rejectedHeaders` was sent. */
export async function waitForNewToken(rejectedHeaders) {
  if (!pendingPrompt && rejectedHeaders.Authorization !== getAuthHeaders().Authorization) return;
  await (pendingPrompt ??= promptForToken(Boolean(rejectedHeaders.Authorization)));
}

function promptForToken(wasRejected) {
  const form = dialog.querySelector("form");
  const errorText = form.querySelector(".error");
  const openDialog = (message) => {
    errorText.textContent = message;
    form.reset();
    banner.hidden = true;
    dialog.showModal();
  };
  openDialog(wasRejected ? "The service did not accept that token." : "");
  // After Escape the requests keep waiting, and the banner reopens the dialog.
  dialog.onclose = () => (banner.hidden = !pendingPrompt || dialog.open);
  banner.querySelector("button").onclick = () => openDialog("");
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      const token = form.elements.token.value.trim();
      // fetch rejects a header with other characters, with the same error as for a network failure.
      if (!PRINTABLE_ASCII.test(token)) {
        errorText.textContent = "A token has only ASCII characters. Check the keyboard layout.";
        return;
      }
      sessionStorage.setItem(STORAGE_KEY, token);
      pendingPrompt = null;
      dialog.close();
      resolve();
    };
  });
}
