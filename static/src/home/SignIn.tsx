import { useLayoutEffect, useRef } from "preact/hooks";
import { authUrl, signIn, signInNeeded } from "../api/http";
import { Field, Form } from "../ui/Form";

const HINTS = {
  token: "It is in the address that the server printed when it started.",
  key: "The server's operator makes one with strata apikey create.",
};

/** Asks for credentials over whatever page is open, so that unsaved typing stays where it is. */
export function SignIn() {
  const methods = signInNeeded.value?.methods;
  const element = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => element.current?.showModal(), [methods]);
  if (!methods) return null;
  const kind = methods.includes("token") ? "token" : "key";
  return (
    <dialog ref={element} aria-label="Sign in" onClose={() => element.current?.showModal()}>
      <header>
        <h2>Sign in</h2>
      </header>
      <div class="dialog-body">
        {methods.includes("oidc") && (
          <a
            class="button primary"
            href={authUrl(`/oidc?page=${encodeURIComponent(location.hash.slice(1))}`)}
          >
            Sign in with your organisation
          </a>
        )}
        <Form action="Sign in" submit={({ key }) => signIn(key!)}>
          <Field
            label={kind === "token" ? "Token" : "API key"}
            name="key"
            secret
            hint={HINTS[kind]}
            required
          />
        </Form>
      </div>
    </dialog>
  );
}
