import { signal } from "@preact/signals";
import type { Opened } from "../protocol.generated";
import { sleep } from "../sleep";

type Query = Record<string, string | number | boolean | null | undefined>;

/** A failed request. Status 0 means that the server could not be reached. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

/** Set while requests wait for the user to sign in. They go on once `done` is called. */
export const signInNeeded = signal<{ methods: string[]; done: () => void } | null>(null);
let signingIn: Promise<boolean> | null = null;

export const authUrl = (path = "") => new URL(`v1/auth${path}`, document.baseURI).href;

/** False if this server has no way to sign in, as behind a proxy that does that. */
async function awaitSignIn(): Promise<boolean> {
  const { methods } = await request<{ methods: string[] }>("GET", authUrl());
  if (methods.length) await new Promise<void>((done) => (signInNeeded.value = { methods, done }));
  return methods.length > 0;
}

export async function signIn(key: string): Promise<void> {
  await request("POST", authUrl(), { key });
  signInNeeded.peek()?.done();
  signInNeeded.value = null;
}

export async function signOut(): Promise<void> {
  await request("DELETE", authUrl());
  location.reload();
}

/** Relative to the page, so that the app works under any base path. */
export function apiUrl(path: string, query: Query = {}): string {
  const url = new URL(`v1/notebooks${path}`, document.baseURI);
  for (const [name, value] of Object.entries(query)) {
    if (value != null && value !== "") url.searchParams.set(name, String(value));
  }
  return url.href;
}

type Detail = string | { message: string } | { loc: unknown[]; msg: string }[];

function describe(detail: Detail): string {
  if (typeof detail === "string") return detail;
  if (!Array.isArray(detail)) return detail.message;
  return detail.map(({ loc, msg }) => `${loc.slice(1).join(".")}: ${msg}`).join("; ");
}

export async function fetchOk(url: string, init?: RequestInit): Promise<Response> {
  const response = await fetch(url, init).catch(() => {
    throw new ApiError(0, "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 429) {
    const seconds = Number(response.headers.get("Retry-After")) || 1;
    await sleep(seconds * 1000);
    return fetchOk(url, init);
  }
  if (response.status === 401 && url !== authUrl()) {
    signingIn ??= awaitSignIn().finally(() => (signingIn = null));
    if (await signingIn) return fetchOk(url, init);
  }
  // A proxy in front of the server may answer with a page of its own.
  const body = (await response.json().catch(() => ({}))) as { detail?: Detail };
  const message = describe(body.detail ?? `The server answered ${response.status}.`);
  throw new ApiError(response.status, message);
}

async function request<T>(method: string, url: string, body?: object): Promise<T> {
  const content =
    body === undefined || body instanceof FormData
      ? { body }
      : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return (await fetchOk(url, { method, ...content })).json() as Promise<T>;
}

/** A REST client whose paths are relative to `/v1/notebooks` followed by `prefix()`. */
export function restClient(prefix: () => string) {
  const url = (path: string, query?: Query) => apiUrl(prefix() + path, query);
  return {
    url,
    get: <T>(path: string, query?: Query) => request<T>("GET", url(path, query)),
    post: <T>(path: string, body: object = {}) => request<T>("POST", url(path), body),
    put: <T>(path: string, body: object) => request<T>("PUT", url(path), body),
    delete: <T>(path: string) => request<T>("DELETE", url(path)),
  };
}

export const api = restClient(() => "");

const prefetched = new Map<string, Promise<Opened>>();

/** `toRead` opens a session in which nothing runs, which needs only the right to read. */
export function openNotebook(path: string, toRead = false): Promise<Opened> {
  if (toRead) return api.post<Opened>("/view", { path });
  const reply = prefetched.get(path) ?? api.post<Opened>("/open", { path });
  prefetched.delete(path);
  return reply;
}

/** Start the request early. The next `openNotebook(path)` takes its reply, or its failure. */
export function prefetchNotebook(path: string): void {
  const reply = openNotebook(path);
  reply.catch(() => {});
  prefetched.set(path, reply);
}
