import { put_buffers } from "@jupyter-widgets/base";
import type { DOMWidgetView, IClassicComm, WidgetModel, WidgetView } from "@jupyter-widgets/base";
import { ManagerBase } from "@jupyter-widgets/base-manager";
import { MessageLoop } from "@lumino/messaging";
import { Widget } from "@lumino/widgets";
import type { FrameApi, WidgetRenderer } from "../frame/api";
import type { Comm } from "../frame/comms";
import type { SavedModel, SavedTraits, Traits } from "../sandbox/host";
import { ModuleLoader } from "./modules";

/** Stands in for a model that was closed, so that the widget around it is still drawn. */
const CLOSED: SavedModel = {
  model_name: "BoxModel",
  model_module: "@jupyter-widgets/controls",
  model_module_version: "2.0.0",
  state: {},
};

/** The models that one request brought, whose messages wait until they have been drawn. */
interface Loaded {
  isKnown: boolean;
  isLive: boolean;
  resume(): Promise<void>;
}

/** Jupyter's widget manager for one frame. It asks the page for each model as it is needed. */
export class FrameManager extends ManagerBase implements WidgetRenderer {
  private readonly modules: ModuleLoader;
  private readonly loads = new Map<string, Promise<Loaded>>();

  constructor(private readonly api: FrameApi) {
    super();
    this.modules = new ModuleLoader(api);
    api.onNewModel((id) => void this.get_model(id));
  }

  async draw(modelId: string, node: HTMLElement, onlyIfLive: boolean) {
    const loaded = await this.load(modelId, onlyIfLive);
    if (!loaded.isKnown || (onlyIfLive && !loaded.isLive)) return null;
    const view = await this.create_view<DOMWidgetView>(await super.get_model(modelId));
    const widget = view.luminoWidget;
    if (node.isConnected) Widget.attach(widget, node);
    else node.append(view.el);
    void loaded.resume();

    const resize = () => MessageLoop.postMessage(widget, Widget.ResizeMessage.UnknownSize);
    addEventListener("resize", resize);
    return () => {
      removeEventListener("resize", resize);
      if (view.el.isConnected) view.remove();
    };
  }

  override async get_model(modelId: string): Promise<WidgetModel> {
    if (!this.has_model(modelId)) {
      const loaded = await this.load(modelId, false);
      if (!this.has_model(modelId)) return this.add(modelId, CLOSED);
      void loaded.resume();
    }
    return super.get_model(modelId);
  }

  protected async loadClass(name: string, module: string) {
    const found = (await this.modules.load(module))[name];
    if (!found) throw new Error(`${module} has no ${name}.`);
    return found as typeof WidgetModel | typeof WidgetView;
  }

  protected async _create_comm(
    target: string,
    id?: string,
    data?: object,
    metadata?: object,
    buffers?: ArrayBuffer[] | ArrayBufferView[],
  ) {
    const comm = new this.api.Comm(target, id);
    if (data || metadata) comm.open(data, null, metadata, buffers);
    return comm as IClassicComm;
  }

  protected async _get_comm_info() {
    return {};
  }

  private load(modelId: string, onlyIfLive: boolean): Promise<Loaded> {
    if (!this.loads.has(modelId)) {
      const loading = this.fetch(modelId, onlyIfLive);
      this.loads.set(
        modelId,
        loading.finally(() => this.loads.delete(modelId)),
      );
    }
    return this.loads.get(modelId)!;
  }

  private async fetch(modelId: string, onlyIfLive: boolean): Promise<Loaded> {
    const { models, messages, live } = await this.api.ask("widget", modelId);
    const wanted = live || !onlyIfLive ? Object.entries(models) : [];
    const added = wanted
      .filter(([id]) => !this.has_model(id))
      .map(([id, saved]) => {
        const comm = live ? new this.api.Comm(this.comm_target_name, id) : undefined;
        return { comm, saved, model: this.add(id, saved, comm) };
      });
    messages.forEach(this.api.receive);
    const resume = async () => {
      for (const { comm, saved, model } of added.splice(0)) {
        const ready = await model;
        await Promise.all(Object.values(ready.views ?? {}));
        for (const edit of saved.strata_edits ?? []) await this.applyEdit(ready, edit);
        comm?.release();
      }
    };
    return { isKnown: this.has_model(modelId), isLive: live, resume };
  }

  private add(model_id: string, saved: SavedModel, comm?: Comm): Promise<WidgetModel> {
    const { model_name, model_module, model_module_version } = saved;
    const options = { model_id, model_name, model_module, model_module_version };
    return this.new_model({ ...options, comm: comm as IClassicComm }, this.traitsOf(saved));
  }

  /** As a message, for which anywidget waits until its code has loaded. */
  private async applyEdit(model: WidgetModel, edit: SavedTraits): Promise<void> {
    const set = this.traitsOf(edit);
    for (const state of [set, Object.fromEntries(Object.keys(set).map((name) => [name, null]))]) {
      await model._handle_comm_msg({ content: { data: { method: "update", state } } } as never);
    }
  }

  private traitsOf({ state, buffers = [] }: SavedTraits): Traits {
    const views = buffers.map(({ data }) => this.api.fromBase64(data));
    put_buffers(
      state,
      buffers.map(({ path }) => path),
      views,
    );
    return state;
  }
}
