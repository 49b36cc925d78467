"""What a request must pass before a route sees it: the token, and the limit on its body."""

import hashlib
import hmac
import ipaddress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 64 << 10
_PUBLIC = ("/", "/health", "/docs", "/openapi.json")


def digest(token: str) -> str:
    """Replicas and their logs see only this."""
    return hashlib.sha256(token.encode()).hexdigest()


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the host."""
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass
class Gate:
    """Without a token only this machine is served, whatever address Ray's proxy turns out to listen on."""

    app: ASGIApp
    token_digest: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        if scope["path"] not in _PUBLIC and not self._admits(scope, headers):
            refusal = JSONResponse(
                {"detail": "authorization: a bearer token is needed"}, 401, {"WWW-Authenticate": "Bearer"}
            )
            await refusal(scope, receive, send)
            return
        messages: list[Message] = []
        length = int(headers.get("content-length") or 0)
        while (
            scope["method"] == "POST" and length <= MAX_BODY_BYTES and (not messages or messages[-1].get("more_body"))
        ):
            messages.append(await receive())
            length = len(messages[-1].get("body", b"")) + (length if len(messages) > 1 else 0)
        if length > MAX_BODY_BYTES:
            await JSONResponse({"detail": f"body: past the limit of {MAX_BODY_BYTES:,} bytes"}, 413)(
                scope, receive, send
            )
            return

        async def replay() -> Message:
            return messages.pop(0) if messages else await receive()

        await self.app(scope, replay, send)

    def _admits(self, scope: Scope, headers: Headers) -> bool:
        if self.token_digest is None:
            return is_loopback((scope.get("server") or ("",))[0])
        scheme, _, token = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(digest(token.strip()), self.token_digest)
