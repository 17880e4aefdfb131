import { render } from "preact";
import { Home } from "./home/Home";
import { SignIn } from "./home/SignIn";
import { NotebookPage } from "./notebook/NotebookPage";
import { route } from "./router";
import { hasUnsentElsewhere } from "./state/unsentStorage";
import { closeDialog, DialogHost } from "./ui/dialogs";
import { ToastHost } from "./ui/toasts";

function Page() {
  const current = route.value;
  return current ? <NotebookPage key={current.page + current.path} route={current} /> : <Home />;
}

addEventListener("beforeunload", (event) => {
  const open = route.peek();
  if (hasUnsentElsewhere(open?.page === "notebook" ? open.path : undefined)) event.preventDefault();
});

route.subscribe(() => {
  closeDialog();
  scrollTo(0, 0);
});

render(
  <>
    <Page />
    <DialogHost />
    <SignIn />
    <ToastHost />
  </>,
  document.getElementById("app")!,
);
