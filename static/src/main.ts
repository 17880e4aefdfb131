import "./styles/theme.css";
import "./styles/base.css";
import "./preferences";
import { openAhead } from "./api/opening";
import { route } from "./router";

// This file is small, so the server opens the notebook while the browser compiles the rest.
const first = route.peek();
if (first && !first.session) openAhead(first.path);
void import("./app");
