import type { Config } from "../protocol.generated";
import { useAsync } from "../ui/hooks";
import { api } from "./http";

/** The server's configuration, or undefined while it loads. */
export function useConfig(): Config | undefined {
  return useAsync(() => api.get<Config>("/config"), []).value;
}
