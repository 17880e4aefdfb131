import { expect, test } from "vitest";
import { Connection } from "../src/state/connection";
import { advance, FakeServer, openNotebook, ROUTE } from "./server";

test.each([
  [{}, "POST /open", "ws/s1"],
  [{ session: "s0" }, "GET /s0/dag", "ws/s0"],
  [{ session: "s0", page: "app" as const }, "GET /s0/dag", "ws/s0?role=app"],
])("the route %j starts with %s, and is live after a snapshot", async (route, request, path) => {
  const server = new FakeServer([]);
  const connection = new Connection({ ...ROUTE, ...route }, () => {});
  await connection.start();
  expect(server.requests.map(([name]) => name)).toEqual([request]);
  expect([server.socket.url, connection.live.value]).toEqual([
    `ws://127.0.0.1/v1/notebooks/${path}`,
    false,
  ]);
  server.accept();
  expect(connection.live.value).toBe(true);
});

test.each([
  [0, { phase: "reconnecting" }],
  [502, { phase: "reconnecting" }],
  [500, { phase: "closed", message: "status 500", canReopen: true }],
  [403, { phase: "closed", message: "status 403", canReopen: true }],
])("opening fails with status %i", async (status, state) => {
  const server = new FakeServer([]);
  server.replies["POST /open"] = server.replies["POST /view"] = status;
  const connection = new Connection(ROUTE, () => {});
  await connection.start();
  expect(connection.state.value).toEqual(state);
});

test.each([
  ["shutdown", { phase: "reconnecting" }],
  ["idle", { phase: "closed", message: "bye", canReopen: true }],
  ["deleted", { phase: "closed", message: "bye", canReopen: false }],
])("the session closes for %s", async (reason, state) => {
  const { server, notebook } = await openNotebook();
  server.emit("session_closed", { reason, message: "bye" });
  expect([notebook.connection.state.value, notebook.connection.sessionId.value]).toEqual([
    state,
    null,
  ]);
});

test.each([
  ["still exists", {}, "s1"],
  ["has gone", 404, "s2"],
])("offline typing is sent after reconnecting, when the session %s", async (_, reply, session) => {
  const { server, notebook, cell } = await openNotebook();
  server.replies["GET /s1/dag"] = reply;
  server.replies["POST /open"] = { ...server.snapshot(), session_id: "s2" };
  server.drop();
  cell("a").draft.edit("offline");
  await advance(1000);
  server.accept();
  expect(notebook.connection.sessionId.value).toBe(session);
  expect(server.takeFrames()).toMatchObject([["cell_source_update", { source: "offline" }]]);
});

test("retries slow down to one every 3 s, and end when the notebook is closed", async () => {
  const { server, notebook } = await openNotebook();
  const retriesIn = async (ms: number) => {
    await advance(ms);
    return server.requests.splice(0).length;
  };
  server.replies["GET /s1/dag"] = 0;
  server.drop();
  expect(await retriesIn(200 + 300 + 450)).toBe(3);
  await retriesIn(30_000);
  expect(await retriesIn(30_000)).toBe(10);
  notebook.close();
  expect(await retriesIn(30_000)).toBe(0);
});
