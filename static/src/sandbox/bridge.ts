import { dequal } from "dequal";
import { decoded } from "../outputs/addresses";
import * as mime from "../outputs/mime";
import type { CommMessagePayload, CommSendPayload } from "../protocol.generated";
import type { CommListener, OutputHost, Traits } from "./host";
import { forFrame, isLoader, librariesAmong, storedModels, versionOf } from "./items";
import type { FrameOutput, PageServices, ToFrame, ToPage } from "./messages";

export interface FrameProps {
  host: OutputHost;
  cellId: string;
  bundles: mime.MimeBundle[];
}

export interface BridgeEvents {
  resize(height: number): void;
  /** Something that it shows has no kernel. */
  disconnect(): void;
  /** Its widgets are out of step, and only a new frame will do. */
  restart(): void;
}

const WIDGET_TARGET = "jupyter.widget";

/**
 * The page's end of one frame: it answers `PageServices`, and passes comm messages both ways. A
 * frame gets and sends only those of the comms that it has asked for by their unguessable names.
 */
export class Bridge implements CommListener {
  private bundles: mime.MimeBundle[] = [];
  private shown: { version: unknown; output: Promise<FrameOutput> }[] = [];
  private keys = 0;
  private colorScheme = "";
  private posting = Promise.resolve();
  private readonly widgets = new Set<string>();
  private readonly otherComms = new Set<string>();
  private readonly targets = new Set<string>();
  private readonly unanswered = new Set<string>();
  private usesKernel = false;
  private hasSent = false;
  private isClosed = false;
  private readonly stopListening?: () => void;

  constructor(
    private readonly frame: Window,
    private readonly host: OutputHost,
    private readonly cellId: string,
    private readonly events: BridgeEvents,
  ) {
    this.stopListening = host.kernel?.listen(this);
  }

  close(): void {
    this.isClosed = true;
    this.stopListening?.();
  }

  show(bundles: mime.MimeBundle[], colorScheme: string): void {
    const before = this.shown;
    this.bundles = bundles;
    this.shown = bundles.map((bundle, index) => {
      const [version, old] = [versionOf(bundle), this.shown[index]];
      return old && dequal(old.version, version) ? old : { version, output: this.load(bundle) };
    });
    const isSame =
      before.length === bundles.length && before.every((one, at) => one === this.shown[at]);
    if (isSame && colorScheme === this.colorScheme) return;
    this.colorScheme = colorScheme;
    const outputs = Promise.all(this.shown.map(({ output }) => output));
    const base = this.host.files?.base().catch(() => null);
    this.posting = this.posting.then(async () => {
      const settings = { colorScheme, base: (await base) ?? null, hidesCode: this.host.hidesCode };
      this.post({ type: "show", settings, outputs: await outputs });
    });
  }

  async answer({ id, name, args }: ToPage & { type: "call" }): Promise<void> {
    try {
      if (!Object.hasOwn(this.services, name)) throw new Error("There is no such service.");
      const value = await (this.services[name] as (...args: unknown[]) => unknown)(...args);
      this.post({ type: "reply", id, value });
    } catch (error) {
      this.post({ type: "reply", id, error: (error as Error).message });
    }
  }

  message(message: CommMessagePayload): void {
    const { msg_type, content, reply_to } = message;
    const id = String(content.comm_id);
    if (msg_type === "comm_open" && this.targets.has(String(content.target_name))) {
      this.otherComms.add(id);
    }
    const isAnswer = msg_type === "status" && this.unanswered.delete(reply_to ?? "");
    const isOurs = this.widgets.has(id) || this.otherComms.has(id);
    if (isAnswer || isOurs || this.isNewLink(message)) this.post({ type: "comm", message });
  }

  lost(commIds: string[]): void {
    if (commIds.some((id) => this.widgets.has(id))) this.events.restart();
    else if (this.hasSent && commIds.some((id) => this.otherComms.has(id)))
      this.events.disconnect();
  }

  reconnected(): void {
    if (this.usesKernel) this.events.restart();
  }

  private readonly services: PageServices = {
    asset: (name) => this.host.asset(String(name)),

    libraries: () => {
      const all = this.host.displaysThrough(this.cellId);
      const own = all.findIndex(({ data }) => data === this.bundles[0]?.data);
      return librariesAmong(own < 0 ? all : all.slice(0, own));
    },

    widget: async (model_id) => {
      this.usesKernel = true;
      const live = await this.host.kernel?.sync({ model_id: String(model_id) });
      if (live && model_id in live.models) {
        for (const id of Object.keys(live.models)) this.widgets.add(id);
        return { ...live, live: true };
      }
      const own = this.bundles.find((bundle) => mime.modelIdOf(bundle) === model_id);
      if (own) this.events.disconnect();
      return { models: own ? await storedModels(own) : {}, messages: [], live: false };
    },

    listenToTarget: async (target_name) => {
      if (String(target_name).startsWith(WIDGET_TARGET)) return [];
      const { messages = [] } = (await this.host.kernel?.sync({ target_name })) ?? {};
      this.targets.add(target_name);
      for (const { content } of messages) this.otherComms.add(String(content.comm_id));
      return messages;
    },

    send: (message) => this.send(message),

    typeset: async (text, kind) => (await import("./typeset")).typesetToMarkup(String(text), kind),

    openLink: async (address) => {
      if (!navigator.userActivation.isActive) return;
      const url = new URL(address);
      const base = await this.host.files?.base();
      const path = base && url.href.startsWith(base) && url.href.slice(base.length);
      if (path) open(this.host.files!.downloadUrl(decoded(path.replace(/[?#].*/, ""))));
      else if (/^(https?|mailto):$/.test(url.protocol)) open(url, "_blank", "noopener,noreferrer");
    },

    resize: (height) => void (Number.isFinite(height) && this.events.resize(height)),
  };

  private send({ msg_type, content, metadata, buffers, message_id }: CommSendPayload): void {
    const id = String(content.comm_id);
    if (msg_type === "comm_open") {
      const target = String(content.target_name);
      // That target would hand over the state of every widget, passwords included.
      if (target.startsWith(`${WIDGET_TARGET}.`)) return;
      (target === WIDGET_TARGET ? this.widgets : this.otherComms).add(id);
    } else if (this.widgets.has(id) || this.otherComms.has(id)) {
      this.hasSent ||= !this.bundles.some(isLoader); // Which has a comm, and nothing to operate.
    } else {
      return;
    }
    if (message_id) this.unanswered.add(message_id);
    const cell_id = this.cellId;
    this.host.kernel?.send({ msg_type, content, metadata, buffers, message_id, cell_id });
  }

  /** Whether it opens a model with no view, such as a `jslink`, that names one of the frame's. */
  private isNewLink({ msg_type, content }: CommMessagePayload): boolean {
    const state = (content.data as Traits | undefined)?.state as Traits | undefined;
    if (msg_type !== "comm_open" || !state || state._view_name) return false;
    const named = Object.values(state).flat().map(String);
    return named.some((each) => this.widgets.has(each.replace("IPY_MODEL_", "")));
  }

  private async load(bundle: mime.MimeBundle): Promise<FrameOutput> {
    const key = this.keys++;
    const failed = ({ message }: Error) => ({
      data: { "text/plain": `This output could not be drawn: ${message}` },
      metadata: {},
    });
    return { key, bundle: await forFrame(bundle).catch(failed) };
  }

  private post(message: ToFrame): void {
    if (!this.isClosed) this.frame.postMessage(message, "*");
  }
}
