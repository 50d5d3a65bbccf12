"""What `celery -A celeriac_workers` finds: the application, set by the `CELERIAC_*` variables."""

from celeriac._settings import load_settings
from celeriac_workers.bridge.app import create_app

app = create_app(load_settings())
