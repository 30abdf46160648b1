"""An OpenID Connect issuer that logs anyone in as one person, and checks what a real one would."""

import base64
import hashlib
import secrets
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from yarl import URL

from support.endpoints import Mock

CLIENT, SECRET, AUDIENCE = "page", "client-secret", "gateway"


class Issuer(Mock):
    def __init__(self):
        super().__init__()
        self.keys = {"first": rsa.generate_private_key(65537, 2048), "next": ec.generate_private_key(ec.SECP256R1())}
        self.published, self.fetches, self.is_up, self._codes = ["first"], 0, True, {}

    def settings(self, **more):
        return {"identity": {"oidc": {"issuer": self.url, "audience": AUDIENCE, **more}}}

    def token(self, key="first", kid=None, **claims):
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "ada", "exp": time.time() + 600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, self.keys[key], "RS256" if key == "first" else "ES256", {"kid": kid or key})

    async def _handle(self, request):
        if not self.is_up:
            return web.Response(status=503)
        if request.path == "/jwks":
            self.fetches += 1
            kinds = {"first": jwt.algorithms.RSAAlgorithm, "next": jwt.algorithms.ECAlgorithm}
            keys = [kinds[kid].to_jwk(self.keys[kid].public_key(), True) | {"kid": kid} for kid in self.published]
            return web.json_response({"keys": keys})
        if request.path == "/authorize":
            self._codes[code := secrets.token_hex()] = query = request.query
            raise web.HTTPFound(URL(query["redirect_uri"]).with_query(code=code, state=query["state"]))
        if request.path == "/token":
            return await self._redeem(request)
        endpoints = {"jwks_uri": "jwks", "authorization_endpoint": "authorize", "token_endpoint": "token"}
        return web.json_response({"issuer": self.url} | {name: f"{self.url}/{at}" for name, at in endpoints.items()})

    async def _redeem(self, request):
        form = await request.post()
        asked = self._codes.pop(form["code"], None)
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode().rstrip("=")
        basic = "Basic " + base64.b64encode(f"{CLIENT}:{SECRET}".encode()).decode()
        if not asked or asked["code_challenge"] != proof or request.headers.get("Authorization") != basic:
            return web.json_response({"error": "invalid_grant"}, status=400)
        return web.json_response({"id_token": self.token(aud=CLIENT, nonce=asked["nonce"])})
