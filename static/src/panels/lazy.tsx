import type { FunctionComponent } from "preact";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";

/** A panel's content, whose code is fetched when it is first shown. */
export function lazy(load: () => Promise<{ default: FunctionComponent }>): FunctionComponent {
  let Content: FunctionComponent | undefined;
  return function Lazy() {
    const { error } = useAsync(async () => (Content ??= (await load()).default), []);
    if (Content) return <Content />;
    return error ? <Notice tone="error">{error}</Notice> : <progress />;
  };
}
