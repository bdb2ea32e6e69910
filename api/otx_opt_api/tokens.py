"""Named tokens. Only their hashes are stored."""

import hashlib
import re
import secrets

import sqlalchemy as sa

from otx_opt.errors import InputError, unknown_name
from otx_opt_api.database import now, tokens
from otx_opt_api.schemas import OPERATOR


class Tokens:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def add(self, name: str) -> str:
        """Returns the token, which cannot be had again."""
        if not re.fullmatch(r"\w[\w.@ -]{0,62}", name) or name.strip().lower() == OPERATOR:
            raise InputError(
                f"A token's name has up to 63 letters, digits, spaces and . @ _ -, and is not '{OPERATOR}'."
            )
        token = secrets.token_hex(24)
        try:
            with self._engine.begin() as connection:
                connection.execute(tokens.insert().values(name=name, digest=_digest(token.encode()), created_at=now()))
        except sa.exc.IntegrityError as error:
            raise InputError(f"There is a token '{name}' already. Revoke it first.") from error
        return token

    def created(self) -> dict[str, str]:
        """When each was made, by name."""
        with self._engine.connect() as connection:
            return {row.name: row.created_at for row in connection.execute(sa.select(tokens).order_by(tokens.c.name))}

    def revoke(self, name: str) -> None:
        with self._engine.begin() as connection:
            revoked = connection.execute(tokens.delete().filter_by(name=name)).rowcount
        if not revoked:
            raise InputError(unknown_name("token", name, self.created()))

    def owner_of(self, token: bytes) -> str | None:
        with self._engine.connect() as connection:
            return connection.scalar(sa.select(tokens.c.name).filter_by(digest=_digest(token)))


def _digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()
