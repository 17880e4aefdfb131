import "./styles/theme.css";
import "./styles/base.css";
import "./preferences";
import { prefetchNotebook, signIn } from "./api/http";
import { route } from "./router";

// The token in the address that the server printed becomes a cookie, and leaves the address bar.
const token = new URLSearchParams(location.search).get("token");
if (token) history.replaceState(null, "", location.pathname + location.hash);
const signedIn = token ? signIn(token).catch(() => {}) : Promise.resolve();

// This file is small, so the server opens the notebook while the browser compiles the rest.
const first = route.peek();
void signedIn.then(() => {
  if (first && !first.session && first.page !== "view") prefetchNotebook(first.path);
  return import("./app");
});
