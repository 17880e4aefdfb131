import {
  Bookmark,
  Bug,
  Cpu,
  Database,
  Download,
  FolderOpen,
  Gauge,
  History,
  KeyRound,
  ListTree,
  Package,
  Sparkles,
  SquareTerminal,
  TextSearch,
  Variable,
  Waypoints,
  type LucideIcon,
} from "lucide-preact";
import type { FunctionComponent } from "preact";
import { AssistantPanel } from "../assistant/AssistantPanel";
import { lazy } from "../ui/lazy";
import { ConnectionsPanel } from "./ConnectionsPanel";
import { EnvironmentPanel } from "./EnvironmentPanel";
import { ExportPanel } from "./ExportPanel";
import { GraphPanel } from "./GraphPanel";
import { HistoryPanel } from "./HistoryPanel";
import { InspectPanel } from "./InspectPanel";
import { MountsPanel } from "./MountsPanel";
import { ProfilePanel } from "./ProfilePanel";
import { RuntimePanel } from "./RuntimePanel";
import { SecretsPanel } from "./SecretsPanel";
import { VariablesPanel } from "./VariablesPanel";

export interface Panel {
  id: string;
  title: string;
  icon: LucideIcon;
  Content: FunctionComponent;
  /** The rail leaves a gap before it. */
  startsGroup?: true;
}

/** One entry here gives a panel its button in the rail and its command in the palette. */
export const PANELS: Panel[] = [
  {
    id: "outline",
    title: "Outline",
    icon: ListTree,
    Content: lazy(() => import("./OutlinePanel")),
  },
  {
    id: "find",
    title: "Find and replace",
    icon: TextSearch,
    Content: lazy(() => import("./FindPanel")),
  },
  { id: "graph", title: "Graph", icon: Waypoints, Content: GraphPanel },
  { id: "variables", title: "Variables", icon: Variable, Content: VariablesPanel },
  { id: "inspect", title: "Inspect", icon: SquareTerminal, Content: InspectPanel },
  { id: "debugger", title: "Debugger", icon: Bug, Content: lazy(() => import("./DebuggerPanel")) },
  { id: "profile", title: "Profile", icon: Gauge, Content: ProfilePanel },
  { id: "history", title: "History", icon: History, Content: HistoryPanel },
  {
    id: "named",
    title: "Named results",
    icon: Bookmark,
    Content: lazy(() => import("./NamedResultsPanel")),
  },
  { id: "assistant", title: "Assistant", icon: Sparkles, Content: AssistantPanel },
  {
    id: "environment",
    title: "Packages",
    icon: Package,
    Content: EnvironmentPanel,
    startsGroup: true,
  },
  { id: "secrets", title: "Env and secrets", icon: KeyRound, Content: SecretsPanel },
  { id: "connections", title: "Connections", icon: Database, Content: ConnectionsPanel },
  { id: "mounts", title: "Mounts", icon: FolderOpen, Content: MountsPanel },
  { id: "runtime", title: "Runtime", icon: Cpu, Content: RuntimePanel },
  { id: "export", title: "Export", icon: Download, Content: ExportPanel },
];
