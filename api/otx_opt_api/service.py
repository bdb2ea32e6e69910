"""The parts that the HTTP calls work on."""

from typing import Annotated

from fastapi import Depends, Request

from otx_opt_api.database import open_database
from otx_opt_api.intake.catalog import Catalog
from otx_opt_api.intake.rehearsal import Rehearsals
from otx_opt_api.jobs import Jobs
from otx_opt_api.settings import Settings
from otx_opt_api.tokens import Tokens
from otx_opt_api.uploads import Uploads


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = open_database(settings)
        self.jobs = Jobs(settings, self.engine)
        self.uploads = Uploads(settings, self.engine)
        self.catalog = Catalog(settings.data_dir)
        self.rehearsals = Rehearsals(settings.data_dir)
        self.tokens = Tokens(self.engine)


async def _service_of(request: Request) -> Service:
    return request.app.state.service


async def _owner_of(request: Request) -> str:
    return request.state.owner


TheService = Annotated[Service, Depends(_service_of)]
Owner = Annotated[str, Depends(_owner_of)]
