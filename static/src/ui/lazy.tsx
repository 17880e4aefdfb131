import type { FunctionComponent } from "preact";
import { useAsync } from "./hooks";
import { Notice } from "./Notice";

/** A component whose code is fetched when it is first shown. */
export function lazy<Props extends object = object>(
  load: () => Promise<{ default: FunctionComponent<Props> }>,
): FunctionComponent<Props> {
  let Content: FunctionComponent<Props> | undefined;
  return function Lazy(props: Props) {
    const { error } = useAsync(async () => (Content ??= (await load()).default), []);
    if (Content) return <Content {...props} />;
    return error ? <Notice tone="error">{error}</Notice> : <progress />;
  };
}
