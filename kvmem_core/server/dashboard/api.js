// Calls to the server. The key lasts as long as the tab, and travels only in a header.

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
  forget: () => sessionStorage.removeItem("key"),
};

// The address that `kvmem serve` prints carries the token, which should not stay on the screen.
const token = new URLSearchParams(location.search).get("token");
if (token) {
  key.set(token);
  history.replaceState(null, "", location.pathname);
}

// Resolves to the answer's JSON. A refusal rejects with the server's message, `status` and `code`.
export async function call(path, options) {
  const headers = key.get() ? { Authorization: `Bearer ${key.get()}` } : {};
  const response = await fetch(path, { headers, ...options });
  const body = await response.json();
  if (response.ok) return body;
  throw Object.assign(new Error(body.error.message), { status: response.status, code: body.error.code });
}
