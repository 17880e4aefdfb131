import type { Config } from "../protocol.generated";
import { useLoaded } from "../ui/hooks";
import { api } from "./http";

/** What this server offers, once it has said. */
export function useConfig(): Config | undefined {
  return useLoaded(() => api.get<Config>("/config"), []).value;
}
