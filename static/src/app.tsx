import { render } from "preact";
import { Home } from "./home/Home";
import { NotebookPage } from "./notebook/NotebookPage";
import { route } from "./router";
import { closeDialog, DialogHost } from "./ui/dialogs";
import { ToastHost } from "./ui/toasts";

function Page() {
  const current = route.value;
  return current ? <NotebookPage key={current.page + current.path} route={current} /> : <Home />;
}

route.subscribe(() => {
  closeDialog();
  scrollTo(0, 0);
});

render(
  <>
    <Page />
    <DialogHost />
    <ToastHost />
  </>,
  document.getElementById("app")!,
);
