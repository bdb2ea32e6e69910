"""The query of every list."""

from typing import Annotated

from fastapi import Query

DEFAULT_LIMIT = 50
Limit = Annotated[int, Query(ge=1, le=500)]
Cursor = Annotated[int | None, Query(ge=0, lt=2**53, description="The `next_cursor` of the page before.")]
