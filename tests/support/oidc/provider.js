// An OpenID provider on loopback, where whoever `/login-as/NAME` last named signs in at once.
// Usage: node provider.js PORT REDIRECT_URI
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [port, redirect] = process.argv.slice(2);
const accounts = {
  ann: { email: "ann@example.com", tenant: "acme", strata_scopes: ["notebook:read"] },
  stranger: { email: "stranger@example.com" },
  unverified: { email: "ann@example.com", email_verified: false, strata_scopes: "admin:*" },
};
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "strata", client_secret: "dummy-secret", redirect_uris: [redirect] }],
  claims: { email: ["email", "email_verified"], profile: ["tenant", "strata_scopes"] },
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts[sub] }) }),
});

let accountId = "ann";
createServer(async (request, response) => {
  if (request.url.startsWith("/login-as/")) {
    accountId = request.url.split("/")[2];
    return response.end();
  }
  if (!request.url.startsWith("/interaction/")) return provider.callback()(request, response);
  const grant = new provider.Grant({ accountId, clientId: "strata" });
  grant.addOIDCScope("openid email profile");
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}).listen(port, "127.0.0.1", () => console.log("listening"));
