import "./styles/theme.css";
import "./styles/base.css";
import "./preferences";
import { prefetchNotebook } from "./api/http";
import { route } from "./router";

// This file is small, so the server opens the notebook while the browser compiles the rest.
const first = route.peek();
if (first && !first.session) prefetchNotebook(first.path);
void import("./app");
