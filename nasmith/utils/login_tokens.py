"""Signed, expiring login tokens, so that neither a login link nor a cookie contains the bearer token."""

import time
from typing import Literal

from itsdangerous import BadSignature, TimestampSigner

Purpose = Literal["link", "cookie"]
LIFETIME_SECONDS: dict[Purpose, int] = {"link": 600, "cookie": 14 * 86400}


def create_signed_token(bearer_token: str, purpose: Purpose) -> str:
    """Return a timestamp signed with `bearer_token`, which is valid only for `purpose`."""
    return _create_signer(bearer_token, purpose).sign(purpose).decode()


def verify_signed_token(bearer_token: str, purpose: Purpose, signed_token: str) -> bool:
    """Return whether `signed_token` was signed with `bearer_token` for `purpose`, and has not expired."""
    try:
        _, signed_at = _create_signer(bearer_token, purpose).unsign(signed_token, return_timestamp=True)
    except BadSignature:
        return False
    # `max_age` would also reject a link created on a machine whose clock is ahead of the master's.
    return time.time() < signed_at.timestamp() + LIFETIME_SECONDS[purpose]


def create_login_link(url: str, bearer_token: str) -> str:
    """Return a link that logs a browser in to the service at `url`."""
    return f"{url.rstrip('/')}/?login={create_signed_token(bearer_token, 'link')}"


def _create_signer(bearer_token: str, purpose: Purpose) -> TimestampSigner:
    return TimestampSigner(bearer_token, salt=purpose, key_derivation="hmac", digest_method="sha256")
