"""Other servers' protocols, as translations onto the same jobs."""

from fastapi import APIRouter

ROUTERS: tuple[APIRouter, ...] = ()
