import type { KernelsReply } from "../protocol.generated";
import { useNotebook } from "../state/notebook";
import { useAsync } from "../ui/hooks";
import { Notice } from "../ui/Notice";
import { toastOnError } from "../ui/toasts";
import { Section } from "./Section";
import { SettingRow } from "./SettingRow";

const SUPPORT = { python: "traced", r: "in order, sharing data", other: "in order" };

/** The installed Jupyter kernels, and which of them the notebook uses. */
export function Kernels() {
  const notebook = useNotebook();
  const { kernel, working_dir, environment } = notebook.settings;
  const { value, error } = useAsync(() => notebook.rest.get<KernelsReply>("/kernels"), []);
  const installed = value?.kernels ?? [];
  const isListed = !kernel || installed.some(({ name }) => name === kernel);
  return (
    <Section title="Kernels">
      {error && <Notice tone="error">{error}</Notice>}
      <ul>
        {installed.map(({ name, display_name, support, problem }) => (
          <SettingRow key={name} name={name} detail={`${display_name}, ${SUPPORT[support]}`}>
            {problem && <small>{problem}</small>}
          </SettingRow>
        ))}
      </ul>
      <label class="setting">
        Default kernel
        <select
          onChange={({ currentTarget }) =>
            toastOnError(notebook.configure("/kernel", { kernel: currentTarget.value || null }))
          }
        >
          <option value="" selected={!kernel}>
            Its own Python {environment.python_version}
          </option>
          {!isListed && <option selected>{kernel}</option>}
          {installed.map(({ name, problem }) => (
            <option key={name} selected={name === kernel} disabled={problem !== null}>
              {name}
            </option>
          ))}
        </select>
      </label>
      <p class="muted">
        Cells run in {working_dir ? <code>{working_dir}</code> : "the notebook's folder"}. One cell
        can choose its own kernel with <code># @kernel NAME</code>.
      </p>
    </Section>
  );
}
