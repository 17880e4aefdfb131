import type { ResultEntry } from "../protocol.generated";
import { ago } from "../ui/format";

const STATES = { stored: "", evicted: "evicted", private: "not stored" };

export function parametersOf({ parameters }: ResultEntry): string {
  return Object.entries(parameters ?? {})
    .map(([name, text]) => `${name}=${text}`)
    .join(" ");
}

/** A result's number, time, commit and parameters. */
export function ResultFacts({ result }: { result: ResultEntry }) {
  const { number, created_at, commit, dirty } = result;
  const marks = [
    result.current && "current",
    result.same_as_previous && "same as before",
    result.partial && "partial",
    STATES[result.state],
  ];
  return (
    <span class="result-facts">
      <b>#{number}</b>
      <time dateTime={created_at} title={new Date(created_at).toLocaleString()}>
        {ago(created_at)}
      </time>
      {commit && (
        <code title={dirty ? `${commit}, with changes that were not committed` : commit}>
          {commit.slice(0, 7)}
          {dirty && " dirty"}
        </code>
      )}
      {marks.map((mark) => mark && <span class="result-mark">{mark}</span>)}
      {parametersOf(result) && <code class="result-parameters">{parametersOf(result)}</code>}
    </span>
  );
}
