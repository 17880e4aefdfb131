"""What hosted identity providers do and `oidc-provider` does not, played by a stand-in."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, OctKey

from strata.notebook.protocol.requests import OidcCallbackQuery, OidcQuery
from strata.server import oidc
from strata.server.auth import Authenticator
from strata.server.errors import HttpError
from strata.server.routes import sign_in
from strata.server.settings import Settings

ENTRA = {"tid": "a-tenant", "ver": "2.0", "oid": "an-object"}
SECRET = "dummy-secret-of-thirty-two-bytes"
UNSIGNED = "eyJhbGciOiJub25lIn0"  # The header {"alg":"none"}.


def new_key(name):
    return ECKey.generate_key("P-256", {"kid": name})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        keys = {"keys": [self.server.published.as_dict(private=False)]}
        pages = {"/keys": keys, "/me": self.server.userinfo}
        self.answer(pages.get(self.path, self.server.metadata))

    def do_POST(self):
        self.server.form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        key = self.server.signing
        header = {"alg": "HS256" if isinstance(key, OctKey) else "ES256"}
        token = jwt.encode(header | ({"kid": key.kid} if key.kid else {}), self.server.claims, key)
        if self.server.is_unsigned:
            token = f"{UNSIGNED}.{token.split('.')[1]}."
        self.answer({"access_token": "dummy", "token_type": "Bearer", "id_token": token})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class StandIn(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.published = self.signing = new_key("first")
        self.userinfo, self.is_unsigned = {}, False
        self.metadata = {
            "issuer": self.url,
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "jwks_uri": f"{self.url}/keys",
            "id_token_signing_alg_values_supported": ["ES256"],
        }

    def settings(self, **options):
        options = {"issuer": self.url, "default_scopes": "notebook:read"} | options
        options |= {"client_id": "strata", "client_secret": SECRET}
        named = {f"oidc_{name}": value for name, value in options.items()}
        return Settings(
            deployment_mode="service", auth_mode="oidc", artifact_dir=self.folder, **named
        )

    def client(self, **options):
        settings = self.settings(**options)
        return oidc.OidcProvider(settings, Authenticator(settings))

    def sign_in(self, client, **claims):
        async def both_steps():
            headers = await client.begin("http://strata", "http://strata/back", "")
            query = {k: v for k, (v,) in parse_qs(urlsplit(headers["Location"]).query).items()}
            now = int(time.time())
            self.claims = {"iss": self.metadata["issuer"], "sub": "1", "aud": "strata", "iat": now}
            self.claims |= {"exp": now + 60, "nonce": query["nonce"], "email": "ann@example.com"}
            self.claims |= claims
            cookie = {"Cookie": headers["Set-Cookie"].partition(";")[0]}
            return await client.finish(cookie, "http://strata/back", "code", query["state"])

        return asyncio.run(both_steps())[0]


@pytest.fixture
def provider(tmp_path):
    with StandIn(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "claims",
    [
        {"iss": "other"},
        {"aud": "other"},
        {"aud": ["strata", "other"]},
        {"azp": "other"},
        {"nonce": "old"},
        {"nonce": None},
        {"exp": 1},
    ],
)
def test_a_token_for_another_sign_in_is_refused(provider, claims):
    with pytest.raises(HttpError, match="InvalidIDTokenError"):
        provider.sign_in(provider.client(), **claims)


def test_a_withdrawn_key_stops_working_and_its_successor_works(provider):
    client = provider.client()
    provider.sign_in(client)
    provider.published = new_key("second")
    with pytest.raises(HttpError, match="did not confirm"):
        provider.sign_in(client)
    provider.signing = provider.published
    assert provider.sign_in(client).principal == "ann@example.com"


def test_the_metadata_says_who_issues_and_how_to_send_the_secret(provider):
    provider.metadata["issuer"] += "/"
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    provider.sign_in(provider.client(request_scopes="email"))
    assert provider.form["client_secret"] == [SECRET]
    provider.metadata["issuer"] += "{tenantid}/v2.0"
    with pytest.raises(HttpError, match="STRATA_OIDC_ISSUER is not the issuer"):
        provider.sign_in(provider.client())


def test_google_lets_in_only_the_named_domain(provider):
    with pytest.raises(ValueError, match="anyone with a Google account"):
        provider.settings(issuer=oidc.GOOGLE_ISSUER)
    client = provider.client(required_claims="hd=example.com")
    assert provider.sign_in(client, hd="example.com").principal == "ann@example.com"
    for claims in ({}, {"hd": "example.com.other"}):
        with pytest.raises(HttpError, match="lacks the hd"):
            provider.sign_in(client, **claims)


def test_only_googles_issuer_may_lack_its_scheme():
    assert "accounts.google.com" in oidc._spellings_of(oidc.GOOGLE_ISSUER)
    assert oidc._spellings_of("https://id.example.com") == ["https://id.example.com"]


def test_an_address_from_entra_needs_a_verified_domain(provider):
    with pytest.raises(HttpError, match="xms_edov"):
        provider.sign_in(provider.client(), **ENTRA)
    assert provider.sign_in(provider.client(), **ENTRA, xms_edov=True).principal
    by_id = provider.client(principal_claim="oid")
    assert provider.sign_in(by_id, **ENTRA).principal == "an-object"


def test_a_claim_may_be_nested(provider):
    client = provider.client(scopes_claim="resource_access.my.app.roles", default_scopes="")
    caller = provider.sign_in(client, resource_access={"my.app": {"roles": ["notebook:write"]}})
    assert caller.scopes == {"notebook:write"}


def test_other_audiences_are_trusted_if_the_token_was_issued_to_us(provider):
    assert provider.sign_in(provider.client(), aud=["strata", "api"], azp="strata").principal


@pytest.mark.parametrize("named", [{}, {"kid": "shared"}])
def test_the_client_secret_is_the_key_of_a_mac_that_the_provider_offers(provider, named):
    provider.signing = OctKey.import_key(SECRET, named)
    with pytest.raises(HttpError, match="did not confirm"):
        provider.sign_in(provider.client())
    provider.metadata["id_token_signing_alg_values_supported"].append("HS256")
    assert provider.sign_in(provider.client()).principal == "ann@example.com"
    provider.signing = OctKey.import_key(SECRET.upper(), named)
    with pytest.raises(HttpError, match="did not confirm"):
        provider.sign_in(provider.client())


def test_an_unsigned_token_is_refused_even_if_the_provider_offers_that(provider):
    provider.metadata["id_token_signing_alg_values_supported"].append("none")
    provider.is_unsigned = True
    with pytest.raises(HttpError, match="InvalidIDTokenError"):
        provider.sign_in(provider.client())


def test_user_info_must_be_about_the_same_person(provider):
    provider.metadata["userinfo_endpoint"] = f"{provider.url}/me"
    provider.userinfo = {"sub": "1", "strata_scopes": "notebook:write"}
    assert "notebook:write" in provider.sign_in(provider.client()).scopes
    provider.userinfo["sub"] = "2"
    with pytest.raises(HttpError, match="did not confirm"):
        provider.sign_in(provider.client())


def test_a_provider_elsewhere_needs_https(provider):
    with pytest.raises(ValueError, match="must begin with https"):
        provider.settings(issuer="http://id.example.invalid")
    # Only browsers are sent to this endpoint, so the test never connects to it.
    provider.metadata["authorization_endpoint"] = "http://id.example.invalid/authorize"
    with pytest.raises(HttpError, match="authorization_endpoint does not use https"):
        provider.sign_in(provider.client())


def test_corrected_metadata_needs_no_restart(provider):
    client, right = provider.client(), provider.metadata["authorization_endpoint"]
    provider.metadata["authorization_endpoint"] = "http://id.example.invalid/authorize"
    with pytest.raises(HttpError, match="does not use https"):
        provider.sign_in(client)
    provider.metadata["authorization_endpoint"] = right
    assert provider.sign_in(client).principal == "ann@example.com"


def test_a_refusal_is_a_page_with_the_message_as_text(provider):
    server = SimpleNamespace(oidc=provider.client())
    request = SimpleNamespace(server=server, address="http://strata", headers={})
    query = OidcQuery(page='/a"b')
    headers = asyncio.run(sign_in.begin_oidc(request, query)).reply.headers
    request.headers["Cookie"] = headers["Set-Cookie"].partition(";")[0]
    [state] = parse_qs(urlsplit(headers["Location"]).query)["state"]
    answer = OidcCallbackQuery(state=state, error="<b>no</b>")
    denied = asyncio.run(sign_in.finish_oidc(request, answer))
    assert b"answered &lt;b&gt;no&lt;/b&gt;" in denied.reply.content
    provider.metadata["issuer"] += "/other"
    misconfigured = asyncio.run(sign_in.begin_oidc(request, query))
    assert (denied.status, misconfigured.status) == (401, 502)
    for page in (denied.reply, misconfigured.reply):
        assert page.media_type.startswith("text/html")
        assert b'<a href="http://strata/#/a&quot;b">Try again</a>' in page.content


def test_an_error_is_believed_only_with_the_state_of_this_browser(provider):
    client = provider.client()
    headers = asyncio.run(client.begin("http://strata", "http://strata/back", ""))
    cookie = {"Cookie": headers["Set-Cookie"].partition(";")[0]}
    [state] = parse_qs(urlsplit(headers["Location"]).query)["state"]
    for given, message in ((state, "answered access_denied"), ("other", "another browser")):
        with pytest.raises(HttpError, match=message):
            asyncio.run(client.finish(cookie, "http://strata/back", "", given, "access_denied"))
